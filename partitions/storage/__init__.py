"""What a replica keeps on disk."""
