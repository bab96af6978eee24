"""The task that joins one Raft core to its storage, its state machine and the other brokers."""
