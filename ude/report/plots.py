"""The report's plots. Each draws on an axis that it is given."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

MODEL, TRAIN, TEST = "#0072b2", "#333333", "#d55e00"
_MOST_POINTS = 3000


class Panel(NamedTuple):
    """One column or hidden state of one trajectory."""

    title: str
    ts: np.ndarray
    values: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None
    observed: dict[str, tuple[np.ndarray, np.ndarray]]
    """Times and values, under "training" and "test"."""


def _thin(count: int) -> slice:
    return slice(None, None, -(-count // _MOST_POINTS) or 1)


def _dots(ax: Axes, x: np.ndarray, y: np.ndarray, split: str) -> None:
    keep, colour = _thin(len(x)), TEST if split == "test" else TRAIN
    many = len(x) > 200
    style = {"ms": 1.5, "alpha": 0.5} if many else {"ms": 3.5}
    marker = "s" if split == "test" else "o"
    ax.plot(x[keep], y[keep], marker, color=colour, mew=0, label=split, rasterized=many, **style)  # pyright: ignore[reportArgumentType]


def _stay_near(ax: Axes, shown: np.ndarray) -> None:
    """A band that the data do not pin down would flatten everything else, so it is cut off."""
    shown = shown[np.isfinite(shown)]
    if len(shown) and (reach := np.ptp(shown) / 2) > 0:
        low, high = ax.get_ylim()
        ax.set_ylim(max(low, shown.min() - reach), min(high, shown.max() + reach))


def plot_fit(ax: Axes, panel: Panel, time: str) -> None:
    if panel.band is not None and np.isfinite(panel.band).any():
        ax.fill_between(panel.ts, *panel.band, color=MODEL, alpha=0.15, lw=0, label="95 % band")
    for split, (ts, ys) in panel.observed.items():
        _dots(ax, ts, ys, split)
    ax.plot(panel.ts, panel.values, color=MODEL, lw=1.4, label="model")
    _stay_near(ax, np.concatenate([panel.values, *(ys for _, ys in panel.observed.values())]))
    ax.set(title=panel.title, xlabel=time)
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def plot_residuals(
    ax: Axes, column: str, pairs: dict[str, tuple[np.ndarray, np.ndarray]], *, log: bool
) -> None:
    """`pairs` holds the predicted and observed values, under "training" and "test"."""
    ax.axhline(0, color=MODEL, lw=1)
    for split, (predicted, observed) in pairs.items():
        seen = np.isfinite(observed) & (predicted > 0 if log else np.isfinite(predicted))
        x, y = predicted[seen], observed[seen]
        _dots(ax, x, np.log(y / x) if log else y - x, split)
    label = "log(observed / predicted)" if log else "observed - predicted"
    ax.set(title=column, xlabel="predicted", ylabel=label)


def stages(history: Sequence[Any]) -> list[list[Any]]:
    """The history, cut wherever the stage changes or its count starts again."""
    runs: list[list[Any]] = []
    for line in history:
        if not runs or line.stage != runs[-1][-1].stage or line.step < runs[-1][-1].step:
            runs.append([])
        runs[-1].append(line)
    return runs


def plot_loss(ax: Axes, lines: Sequence[Any]) -> None:
    """The loss through one stage."""
    drawn = []
    for field, colour, label in (("loss", MODEL, "training"), ("held_out", TEST, "held out")):
        points = [(line.step, v) for line in lines if (v := getattr(line, field)) is not None]
        if points:
            ax.plot(*zip(*points, strict=True), ".-", color=colour, lw=1.2, ms=3, label=label)
            drawn.append([value for _, value in points])
    values = list(itertools.chain(*drawn))
    if values and min(values) > 0 and max(values) > 10 * min(values):
        ax.set_yscale("log")
    elif values and np.ptp(values) < (margin := 0.01 * abs(values[0])):
        ax.set_ylim(values[0] - 2 * margin, values[0] + 2 * margin)
    ax.set(title=lines[0].stage, xlabel="step", ylabel="loss")
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def plot_term(ax: Axes, term: Any, output: int, input: int, labels: tuple[str, str]) -> None:
    """One output of a network against one of its inputs, along the fitted paths."""
    keep = _thin(len(term.inputs))
    x, y = term.inputs[keep, input], term.outputs[keep, output]
    order = np.argsort(x)
    ends = (
        None if term.lower is None else [e[keep, output][order] for e in (term.lower, term.upper)]
    )
    if term.inputs.shape[1] == 1:
        if ends:
            ax.fill_between(x[order], *ends, color=MODEL, alpha=0.15, lw=0)
        ax.plot(x[order], y[order], color=MODEL, lw=1.4)
    else:
        if ends:
            ax.vlines(x[order], *ends, color="#d9eaf4", lw=1.5, rasterized=True)
        ax.plot(x, y, "o", color=MODEL, ms=2, mew=0, rasterized=True)
    _stay_near(ax, y)
    ax.set(xlabel=labels[0], title=labels[1])
