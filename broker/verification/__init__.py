"""`cluster verify`: brokers hash their replicas, and the command compares the hashes."""
