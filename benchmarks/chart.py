"""Draws the speed ratios as a bar chart."""

from pathlib import Path

from benchmarks.speed import Comparison


def draw(comparisons: list[Comparison], path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "forerun"}
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for panel, phase in zip(panels, ("prefill", "decode"), strict=True):
        rows = [comparison for comparison in comparisons if comparison.phase == phase]
        bars = panel.barh([row.label for row in rows], [row.ratio for row in rows], color="#2a6fb0")
        panel.bar_label(bars, fmt="%.2f×", padding=3)
        panel.axvline(1, color="#333", linewidth=1, linestyle="--")
        panel.set(title=phase.capitalize(), xlabel="Speed, where llama.cpp is 1")
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None})
