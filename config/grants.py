"""What the bearer of a token may do."""

import re
from collections.abc import Iterable
from enum import StrEnum
from fnmatch import translate
from glob import escape

EVERYTHING = "*"


class Right(StrEnum):
    READ = "read"
    WRITE = "write"
    ADMIN = "admin"  # which includes the other two


class Grant:
    """Rights by name. In a pattern `*` stands for any text, and every other character for itself."""

    def __init__(
        self,
        name: str,
        *,
        read: Iterable[str] = (),
        write: Iterable[str] = (),
        admin: Iterable[str] = (),
        groups: Iterable[str] = (),
        monitor: bool = False,
    ) -> None:
        admin = list(admin)
        self.name = name
        self.rules_cluster = EVERYTHING in admin
        self.monitors = monitor or self.rules_cluster  # it sees every topic and group, though not their records
        self._patterns = [*read, *admin], [*write, *admin], admin, [EVERYTHING] if self.rules_cluster else list(groups)
        *topics, self._groups = map(_compile, self._patterns)
        self._topics = dict(zip((Right.READ, Right.WRITE, Right.ADMIN), topics, strict=True))

    def within(self, other: "Grant") -> "Grant":
        """A grant that allows nothing but what both allow."""
        read, write, admin, groups = map(_common, self._patterns, other._patterns)
        monitor = self.monitors and other.monitors
        return Grant(self.name, read=read, write=write, admin=admin, groups=groups, monitor=monitor)

    def allows(self, right: Right, topic: str) -> bool:
        return self._topics[right].match(topic) is not None

    def sees(self, topic: str) -> bool:
        return self.monitors or self.allows(Right.READ, topic) or self.allows(Right.WRITE, topic)

    def may_use(self, group: str) -> bool:
        return self._groups.match(group) is not None


def _common(ours: list[str], theirs: list[str]) -> list[str]:
    """The patterns of each list that the other list covers.

    One pattern covers another if it matches that pattern's own text, stars included.
    """
    return [*filter(_compile(theirs).match, ours), *filter(_compile(ours).match, theirs)]


def _compile(patterns: Iterable[str]) -> re.Pattern[str]:
    choices = [translate("*".join(map(escape, pattern.split("*")))) for pattern in patterns]
    return re.compile("|".join(choices) or "(?!)")
