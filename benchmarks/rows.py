"""The benchmark's results, as a table and a chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HEADER = "| Case | Ours | Against | Result | Goal | |\n" + "|---" * 6 + "|"
# A speed-up over another program hangs on the CPU's instructions. This goal holds on any.
NO_SLOWER = 1


@dataclass(frozen=True)
class Row:
    case: str
    ours: str
    against: str = ""
    result: str = ""
    goal: str = ""
    met: bool | None = None
    speed_up: float | None = None

    @classmethod
    def faster(
        cls,
        case: str,
        ours: float,
        other: str,
        seconds: float,
        goal: float | None = None,
    ) -> "Row":
        ratio, against = seconds / ours, f"{other}, {seconds:.2f} s"
        aim, met = ("", None) if goal is None else (f"{goal:g}×", ratio >= goal)
        return cls(case, f"{ours:.2f} s", against, f"{ratio:.2f}×", aim, met, ratio)

    @classmethod
    def below(
        cls, case: str, value: float, limit: float, unit: str = "", against: str = ""
    ) -> "Row":
        shown, goal = f"{value:.3g} {unit}".strip(), f"≤ {limit:.3g} {unit}".strip()
        return cls(case, shown, against, goal=goal, met=value <= limit)

    @classmethod
    def within(cls, case: str, ours: float, other: str, seconds: float, limit: float) -> "Row":
        """A time that may be at most `limit` times another."""
        ratio, against = ours / seconds, f"{other}, {seconds:.2f} s"
        result, goal = f"{ratio:.2f} of its time", f"≤ {limit:g}"
        return cls(case, f"{ours:.2f} s", against, result, goal, ratio <= limit)

    def __str__(self) -> str:
        verdict = {None: "", True: "met", False: "**missed**"}[self.met]
        cells = self.case, self.ours, self.against, self.result, self.goal, verdict
        return f"| {' | '.join(cells)} |"


def draw(rows: Sequence[Row], path: Path) -> None:
    """A bar for each speed-up."""
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row.speed_up]
    figure = Figure(figsize=(12, 0.9 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        ratio = row.speed_up or 0
        axes.barh(place, ratio, color="#2e7d5b")
        axes.text(ratio * 1.06, place, f"{ratio:.1f}×", va="center")
    labels = [f"{row.case} / {row.against.rpartition(', ')[0]}".replace("`", "") for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    ratios = [1, *(row.speed_up or 1 for row in rows)]
    axes.set_xlim(0.7 * min(ratios), 2 * max(ratios))
    axes.set_xlabel("times as fast")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
