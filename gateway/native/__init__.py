"""The listener for Quorumlog's own protocol, in a broker or in a gateway that runs alone."""
