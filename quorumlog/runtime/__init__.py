"""What every part of a broker or gateway runs on: the clock, the memory budget, the fair queue and the counters."""
