"""What client and server share: records, batches, errors, ids, wire messages and framing."""
