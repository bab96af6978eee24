"""The state machine of a topic's partition: positions, exact retries, validation and retention."""
