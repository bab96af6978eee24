"""What is done to a system, and the figures that come of it."""
