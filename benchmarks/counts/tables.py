"""The counts as Markdown."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median

import quorumlog
from benchmarks.report import number, table

from .count import OPERATIONS, ROLES, Costs
from .instruments import COUNTS


def tables(costs: Costs, functions: int) -> str:
    sections = [f"# Counts of {Path(quorumlog.__file__).parents[1]}", "The median of the samples, for one operation."]
    for name, by_role in costs.items():
        medians = {role: {it: median(each) for it, each in by_role[role].samples.items()} for role in ROLES}
        rows = [[it, *(number(medians[role][it]) for role in ROLES)] for it in COUNTS if it in medians["client"]]
        sections += [f"## {OPERATIONS[name].label}", table(["", *map(str.title, ROLES)], rows)]
        for role in ROLES:
            if calls := _most_first({it: value for it, value in medians[role].items() if it not in COUNTS}):
                sections.append(f"System calls of the {role}: {', '.join(calls)}")
            if functions:
                most_called = _most_first(by_role[role].functions)[:functions]
                sections.append("\n- ".join([f"Python calls of the {role}, on average:", *most_called]))
    return "\n\n".join(sections) + "\n"


def _most_first(counts: Mapping[str, float]) -> list[str]:
    return [f"{number(count)} {name}" for name, count in sorted(counts.items(), key=lambda it: -it[1]) if count]
