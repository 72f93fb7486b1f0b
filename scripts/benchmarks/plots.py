"""Plots of the benchmark's results."""

from pathlib import Path

from matplotlib.figure import Figure

from .compare import Row
from .stiff_problems import PROBLEMS

_TITLES = {
    "A": "A  Lorenz UDE, solve",
    "B": "B  Lorenz UDE, gradient",
    "C": "C  plain Lorenz, solve",
    "D": "D  one trajectory, training step",
    "D100": "D  the same, 100 steps a call",
    "E": "E  stiff UDE, gradient",
}


def plot_ratios(devices: dict[str, list[Row]], path: Path) -> None:
    """A panel for each device: ude and the peers, as multiples of the baseline's speed."""
    figure = Figure(figsize=(6 * len(devices), 4.6), layout="constrained")
    panels = figure.subplots(1, len(devices), squeeze=False)[0]
    for axis, (device, rows) in zip(panels, devices.items(), strict=True):
        shown = [
            row
            for row in rows
            if row["case"] in _TITLES
            and "ratio" in row
            and not row["route"].startswith(("diffrax", "ude (", "no solve"))
        ]
        names = [_TITLES[r["case"]] if r["route"] == "ude" else r["route"] for r in shown]
        colours = ["#1f6fb4" if row["route"] == "ude" else "#b8bec6" for row in shown]
        bars = axis.barh(range(len(shown)), [row["ratio"] for row in shown], color=colours)
        labels = [f"{row['ratio']:{',.0f' if row['ratio'] >= 10 else '.2g'}}x" for row in shown]
        axis.bar_label(bars, labels, padding=3)
        axis.set_yticks(range(len(shown)), names)
        axis.axvline(1, color="grey", linewidth=0.6, linestyle=":")
        axis.set(xscale="log", title=device, xlabel="speed over jit(vmap(diffrax)); ude in blue")
        axis.margins(x=0.2)
        axis.invert_yaxis()
    figure.savefig(path, dpi=110)


def plot_precision(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(15, 3.4), layout="constrained")
    for axis, name in zip(figure.subplots(1, len(PROBLEMS)), PROBLEMS, strict=True):
        mine = [row for row in rows if row["case"] == name and "error" in row]
        for route in dict.fromkeys(row["route"] for row in mine):
            points = [(row["error"], row["seconds"]) for row in mine if row["route"] == route]
            colour = {"ude": "C0", "diffrax": "C1", "SciPy LSODA": "C2", "ude dopri8": "C9"}.get(
                route, "C3"
            )
            axis.loglog(*zip(*points, strict=True), "o-", label=route, color=colour)
        axis.set(title=name, xlabel="largest relative error", ylabel="seconds")
        axis.legend(fontsize=7)
    figure.savefig(path, dpi=90)
