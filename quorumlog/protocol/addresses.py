"""HOST:PORT addresses."""

import re
from typing import Self

from msgspec import Struct

DEFAULT_ADDRESS = "127.0.0.1:7460"

_ADDRESS = re.compile(r"(?:\[([0-9A-Za-z:.%]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})")


class Address(Struct, frozen=True):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _ADDRESS.fullmatch(text.strip())
        if match is None or not 0 < int(match[3]) < 65536:
            raise ValueError(f"{text!r} is not an address: expected HOST:PORT, such as {DEFAULT_ADDRESS} or [::1]:7460")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
