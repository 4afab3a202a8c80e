"""The speed benchmarks' ratios, as rows of a table and as a picture."""

import statistics
from dataclasses import dataclass
from pathlib import Path

HEADER = (
    "| scene | contestant | figure | against | figure | ratio | range | target |\n"
    + "| --- " * 8
    + "|"
)


@dataclass(frozen=True)
class Bar:
    label: str
    peer: str
    ratios: list[float]
    figures: tuple[str, str]
    """Each side's median, with its unit."""
    target: float | None
    is_peer: bool
    is_cost: bool
    """Less is better, so the target is the most that the ratio may be."""

    @property
    def median(self) -> float:
        return statistics.median(self.ratios)

    @property
    def is_met(self) -> bool:
        if self.target is None:
            return True
        return self.median <= self.target if self.is_cost else self.median >= self.target

    def row(self, scene: str) -> str:
        bound, verdict = "≤" if self.is_cost else "≥", "met" if self.is_met else "**missed**"
        target = f"{bound} {self.target}, {verdict}" if self.target else ""
        return (
            f"| {scene} | {self.label} | {self.figures[0]} | {self.peer} | {self.figures[1]} "
            f"| {self.median:.2f} | {min(self.ratios):.2f} to {max(self.ratios):.2f} | {target} |"
        )


def draw(scenes: dict[str, list[Bar]], path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    heights = [len(bars) + 0.6 for bars in scenes.values()]
    figure = Figure(figsize=(8, 0.3 * sum(heights) + 1.2), layout="constrained")
    axes = figure.subplots(len(scenes), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axis, (title, bars) in zip(axes, scenes.items(), strict=True):
        for row, bar in enumerate(bars):
            axis.barh(row, bar.median, 0.7, color="#b8bec6" if bar.is_peer else "#3b7dd8")
            axis.hlines(row, min(bar.ratios), max(bar.ratios), color="black", linewidth=1)
            axis.text(max(bar.ratios) + 0.03, row, f"{bar.median:.2f}×", va="center", fontsize=8)
        axis.set_yticks(range(len(bars)), [f"{b.label} ÷ {b.peer}" for b in bars], fontsize=8)
        axis.invert_yaxis()
        axis.axvline(1, color="black", linewidth=0.6, linestyle=":")
        axis.set_title(title, loc="left", fontsize=10)
        axis.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("throughput as a ratio to the peer: median and range")
    path.parent.mkdir(parents=True, exist_ok=True)
    with mpl.rc_context({"svg.hashsalt": "rainband", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
