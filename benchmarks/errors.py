"""The ways in which a benchmark fails."""


class BenchmarkError(Exception):
    """The benchmark cannot go on, for the reason given."""


class VerificationError(BenchmarkError):
    """A system gave back something other than what it acknowledged."""
