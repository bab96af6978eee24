"""What brokers and gateways run on: the clock, the memory budget, the fair queue, metrics and threads.

The client uses only `threads`. This file imports nothing, so that `import quorumlog` does not load trio.
"""
