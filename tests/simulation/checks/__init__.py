"""What must hold at every moment of a run. It is all observed from outside the source."""
