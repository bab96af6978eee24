"""The Kafka listener: a translation of Kafka's requests into the native ones. It needs the extra `kafka`."""
