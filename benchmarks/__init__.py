"""Quorumlog measured beside NATS JetStream and Apache Kafka. Run `python -m benchmarks --help` from a checkout."""
