"""The broker process: it hosts partitions and connects them to their peers."""
