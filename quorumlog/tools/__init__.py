"""The work behind the commands that run outside a broker: backup, export, inspect, verify, bench and dev."""
