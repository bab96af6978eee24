"""Consumer groups: who shares which partitions, and how far each group has come."""
