"""What one operation costs the client, the leader and a follower, in counts that the machine's speed does not move."""
