"""Times as a log-log plot. Needs the `plot` extra."""

from collections.abc import Mapping
from pathlib import Path


def plot_times(
    path: Path, series: Mapping[str, Mapping[int, float]], x_label: str, title: str
) -> None:
    """Each series maps a count of tokens to seconds."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, points in series.items():
        axes.loglog(
            list(points),
            [1e3 * seconds for seconds in points.values()],
            "k--" if name == "roof" else "o-",
            label=name,
        )
    ticks = sorted({tokens for points in series.values() for tokens in points})
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set(xlabel=x_label, ylabel="milliseconds per layer", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
