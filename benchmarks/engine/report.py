"""The table and the plot."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from .contenders import GENERATE, HOST, LLAMA
from .workloads import Workload


@dataclass
class Result:
    """Reply tokens a second in each round, and how many replies fitted their schema."""

    speeds: list[float] = field(default_factory=list)
    valid: list[bool] = field(default_factory=list)

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)


Results = dict[Workload, dict[str, Result]]


def table(results: Results) -> str:
    names = list(next(iter(results.values())))
    others = [name for name in names if name != HOST]
    header = ["workload", "requests", *names, *(f"× {name}" for name in others)]
    rows = [header, ["---"] * len(header)]
    for workload, found in results.items():
        row = [workload.name, str(workload.concurrency)]
        for result in found.values():
            faulty = f" ({sum(result.valid)}/{len(result.valid)} valid)"
            row.append(f"{result.speed:.0f}" + ("" if all(result.valid) else faulty))
        targets = dict(zip((GENERATE, LLAMA), workload.targets, strict=True))
        for name in others:
            target = f" (target {targets[name]:g})" if name in targets else ""
            row.append(f"{found[HOST].speed / found[name].speed:.2f}{target}")
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(results: Results, file: Path) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    names = list(next(iter(results.values())))
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(results))]
        bars = axes.bar(
            places, [found[name].speed for found in results.values()], width, label=name
        )
        axes.bar_label(bars, fmt="%.0f", fontsize=8)
    axes.set_xticks(range(len(results)), [f"{w.name}\n{w.concurrency} at once" for w in results])
    axes.set_ylabel("reply tokens a second")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(file, dpi=130)
