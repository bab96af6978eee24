"""Prints a constraints file that holds each of the package's dependencies at the lowest version that it allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["kafka"]:
    if (found := re.match(r"([\w-]+)>=([\d.]+)", requirement)) is None:
        raise SystemExit(f"error: {requirement} names no lowest version")
    print(f"{found[1]}=={found[2]}")
