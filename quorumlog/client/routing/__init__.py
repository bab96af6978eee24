"""Gets a request to the right broker, and retries it until its deadline."""
