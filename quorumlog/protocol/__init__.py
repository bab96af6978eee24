"""What client and broker share: records, batches, errors, ids, limits and wire messages."""
