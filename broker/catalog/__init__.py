"""The catalog: which brokers and topics exist, and where their replicas belong."""
