"""Plots of basins, of attractors, and of the machine's use during a sweep."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch

from ude.analysis.attractors.grouping import FAILED, UNSETTLED

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
_OTHERS = {UNSETTLED: ("unsettled", "#cccccc"), FAILED: ("failed", "#000000")}


def _style(label: int) -> tuple[str, str]:
    return _OTHERS.get(label) or (f"attractor {label}", _COLOURS[label % len(_COLOURS)])


def plot_basins(ax: Axes, points: np.ndarray, labels: np.ndarray, names: list[str]) -> None:
    """`points` has two columns. Starts that share a cell of a grid share its colour, mixed."""
    found, index = np.unique(labels, return_inverse=True)
    colours = np.array([to_rgb(_style(label)[1]) for label in found])[index]
    (xs, i), (ys, j) = (np.unique(column, return_inverse=True) for column in points.T)
    if len(xs) * len(ys) <= len(points) and min(len(xs), len(ys)) > 1:
        cells = np.zeros((len(ys), len(xs), 4))
        np.add.at(cells, (j, i), np.column_stack([colours, np.ones(len(colours))]))
        cells = np.minimum(cells / np.maximum(cells[..., 3:], 1), 1)
        ax.pcolormesh(xs, ys, cells, shading="nearest", rasterized=True)
    else:
        ax.scatter(*points.T, c=colours, s=9, linewidths=0, rasterized=True)
    shown = [*found[found >= 0][: len(_COLOURS)], *found[found < 0]]
    handles = [Patch(label=text, color=colour) for text, colour in map(_style, shown)]
    ax.legend(handles=handles, fontsize=8, framealpha=0.85)
    ax.set_xlabel(f"initial {names[0]}", parse_math=False)
    ax.set_ylabel(f"initial {names[1]}", parse_math=False)


def plot_traces(ax: Axes, xs: np.ndarray, ys: np.ndarray, names: list[str]) -> None:
    """One row of `xs` and of `ys` for each attractor."""
    for label, (x, y) in enumerate(zip(xs, ys, strict=True)):
        text, colour = _style(label)
        named = text if label < len(_COLOURS) else None
        ax.plot(x, y, color=colour, lw=1, marker="o", markevery=[0], ms=4, label=named)
    if len(ys) > 1:
        ax.legend(fontsize=8, framealpha=0.85)
    ax.set_xlabel(names[0], parse_math=False)
    ax.set_ylabel(names[1], parse_math=False)


def plot_usage(ax: Axes, usage: pd.DataFrame, device: str) -> None:
    top = usage["megabytes"].max()
    ax.plot(usage["seconds"], 100 * usage["busy"], color=_COLOURS[0], label=f"{device} busy")
    label = f"memory, of a peak of {top:,.0f} MB"
    ax.plot(usage["seconds"], 100 * usage["megabytes"] / top, color=_COLOURS[1], label=label)
    ax.set(xlabel="seconds", ylabel="%", xlim=(0, None), ylim=(0, 105))
    ax.legend(fontsize=8, framealpha=0.85)
