"""How a check fails."""


class Violation(AssertionError):
    """The product has broken a rule. Any other exception is a crash, of the product or of the simulator."""

    def __init__(self, rule, details):
        super().__init__(f"{rule}: {details}")
