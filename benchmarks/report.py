"""A run as Markdown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median

from benchmarks.systems.roster import SYSTEMS
from benchmarks.workloads.capacity import GROWTH
from benchmarks.workloads.roster import FIGURES, MEMORY_FIGURES, WORKLOAD_OF, Figure

from .results import Run
from .targets import FLOOR_SHARE, OTHER_TARGETS, SPEED_TARGETS, STRIPPED_FACTOR, Target

TIMES = "\N{MULTIPLICATION SIGN}"


def markdown(run: Run) -> str:
    sections = [
        _heading(run),
        "## Figures\n\nThe median of the rounds, then the least and the most.",
        _by_system(run, FIGURES, _figure_cell, lambda figure: f"{figure.label} ({figure.unit})"),
        "## Memory\n\nThe peak, in MB, of the broker that used the most. It includes what earlier workloads left.",
        _by_system(run, MEMORY_FIGURES, _figure_cell, lambda figure: WORKLOAD_OF[figure.name].name),
        "## CPU\n\nPer cent of a core: the client's calling thread / the whole client / the three brokers together. "
        "Near 100 in the first, the Python client is the limit.",
        _by_system(run, FIGURES, _cpu_cell, lambda figure: figure.label),
        "## Targets for speed\n\nWhere the stripped log is short of a target too, "
        f"the target is to come within {STRIPPED_FACTOR}{TIMES} of it.",
        table(["Workload", "Target", "Measured", "Verdict", "Stripped log"], _target_rows(run, SPEED_TARGETS)),
        "## Other targets",
        table(["Workload", "Target", "Measured", "Verdict"], (row[:-1] for row in _target_rows(run, OTHER_TARGETS))),
    ]
    if run.problems:
        lines = [f"- {' '.join(filter(None, (it.system, it.workload, it.kind)))}: {it.reason}" for it in run.problems]
        sections += ["## Problems", "\n".join(lines)]
    return "\n\n".join(sections) + "\n"


def number(value: float) -> str:
    """To three significant figures, which is more than the rounds agree on."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 1000 else f"{rounded:g}"


def _heading(run: Run) -> str:
    scale = run.scale
    small_gb = scale.small_log_bytes / 1e9
    lines = [
        f"# Run {run.id}, {run.started}\n",
        f"- Command: `{run.command}`",
        f"- Machine: {run.machine}",
        f"- Versions: {', '.join(f'{name} {version}' for name, version in run.versions.items())}",
        f"- Sizes: {scale.keyed_partitions} keyed partitions; {scale.spread_clients} clients over "
        f"{scale.spread_partitions} partitions; {scale.idle_partitions:,} idle partitions for {scale.idle_s:g} s; "
        f"logs of {small_gb:g} and {GROWTH * small_gb:g} GB",
    ]
    if scale.name == "quick":
        lines.append("- A quick run shows that everything works. Its figures and verdicts mean nothing.")
    return "\n".join(lines)


def _by_system(
    run: Run, figures: Mapping[str, Figure], cell: Callable[[Run, str, Figure], str], label: Callable[[Figure], str]
) -> str:
    seen = {system for system, _ in run.rounds} | {problem.system for problem in run.problems}
    systems = [system for system in SYSTEMS.values() if system.name in seen]
    rows = []
    for figure in figures.values():
        workload = WORKLOAD_OF[figure.name]
        cells = [cell(run, system.name, figure) for system in systems]
        if any(cells):
            problems = [run.problem(it.name, workload.name) if it.name in workload.systems else "" for it in systems]
            rows.append([label(figure), *(problem or text for problem, text in zip(problems, cells, strict=True))])
    return table(["", *(system.label for system in systems)], rows)


def _figure_cell(run: Run, system: str, figure: Figure) -> str:
    values = run.values(system, figure.name)
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"


def _cpu_cell(run: Run, system: str, figure: Figure) -> str:
    rounds = [it for it in run.rounds.get((system, figure.name), []) if it.client_cpu is not None]
    shares = zip(*((it.thread_cpu, it.client_cpu, it.brokers_cpu) for it in rounds), strict=True)
    return " / ".join(f"{100 * median(share):.0f}" for share in shares)


def _target_rows(run: Run, targets: Iterable[Target]) -> Iterable[list[str]]:
    for target in targets:
        figure = (FIGURES | MEMORY_FIGURES)[target.figure]
        verdict = target.judge(run)
        unit = TIMES if target.of else f" {figure.unit}"
        wanted = f"{target.sense} {number(target.bound)}{unit} {target.of}".strip()
        wanted += f", or {FLOOR_SHARE} of the floor" if target.or_floor else ""
        ours, stripped = ("" if it is None else number(it) + unit for it in (verdict.ratio, verdict.stripped_ratio))
        yield [figure.label, wanted, ours, verdict.words, stripped]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
