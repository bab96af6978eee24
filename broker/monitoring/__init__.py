"""What a broker says of its own health and of the cluster's: `status`, readiness and metrics."""
