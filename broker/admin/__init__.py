"""The broker's part in an operator's commands: backup, verify and forced recovery."""
