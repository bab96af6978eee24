"""A run as Markdown."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median

from benchmarks.systems.roster import SYSTEMS
from benchmarks.workloads.capacity import GROWTH
from benchmarks.workloads.roster import FIGURES, WORKLOAD_OF, Figure

from .results import Run
from .targets import TARGETS

TIMES = "\N{MULTIPLICATION SIGN}"


def markdown(run: Run) -> str:
    sections = [
        _heading(run),
        "## Figures\n\nThe median of the rounds, then the least and the most.",
        _by_system(run, _figure_cell, lambda figure: f"{figure.label} ({figure.unit})"),
        "## CPU\n\nPer cent of a core: the client's calling thread / the whole client / the three brokers together. "
        "Near 100 in the first, the Python client is the limit.",
        _by_system(run, _cpu_cell, lambda figure: figure.label),
        "## Targets",
        table(["Workload", "Target", "Measured", "Verdict"], _target_rows(run)),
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
        f"- Sizes: {scale.keyed_partitions} keyed partitions; {scale.idle_partitions:,} idle partitions for "
        f"{scale.idle_s:g} s; logs of {small_gb:g} and {GROWTH * small_gb:g} GB",
    ]
    if scale.name == "quick":
        lines.append("- A quick run shows that everything works. Its figures and verdicts mean nothing.")
    return "\n".join(lines)


def _by_system(run: Run, cell: Callable[[Run, str, Figure], str], label: Callable[[Figure], str]) -> str:
    seen = {system for system, _ in run.rounds} | {problem.system for problem in run.problems}
    systems = [system for system in SYSTEMS.values() if system.name in seen]
    rows = []
    for figure in FIGURES.values():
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


def _target_rows(run: Run) -> Iterable[list[str]]:
    for target in TARGETS:
        figure = FIGURES[target.figure]
        ratio, verdict = target.judge(run)
        unit = TIMES if target.of else f" {figure.unit}"
        wanted = f"{target.sense} {number(target.bound)}{unit} {target.of}".strip()
        yield [figure.label, wanted, "" if ratio is None else number(ratio) + unit, verdict]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
