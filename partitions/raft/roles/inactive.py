"""A replica that has not started, or has stopped. It answers nothing, promises nothing and fails every read."""

from .role import Role


class InactiveRole(Role):
    pass
