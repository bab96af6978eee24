"""The role of a replica that has not started, or has stopped."""

from .role import Role


class InactiveRole(Role):
    """It answers no message, and fails every read."""
