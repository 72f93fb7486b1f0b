"""Forecasts, residuals, losses, learned terms and basins. Each plot draws on one axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ude.analysis.attractors.grouping import FAILED, UNSETTLED
from ude.fitting.results.checks import PERCENTILES
from ude.optim.monitor import Progress
from ude.report import figures
from ude.report.learned import LearnedOutput
from ude.report.standings import Standings
from ude.report.verdict import measure
from ude.report.view import View

Views = Mapping[str, View]
_WORDS = {"train": "training", "test": "test"}
_MOST_STAGES = 12


def holds(view: View, split: str, id: str, column: str) -> bool:
    known = split in view.splits and id in view.splits[split].ids
    return known and column in view.columns + view.hidden


def forecast(ax: Axes, views: Views, split: str, id: str, column: str) -> None:
    """Each fit's free run of one trajectory, over its observations."""
    shown = [
        (i, *pair) for i, pair in enumerate(views.items()) if holds(pair[1], split, id, column)
    ]
    curves, samples = [], []
    for i, name, view in shown:
        curve, c = view.curve(split, id), (view.columns + view.hidden).index(column)
        if np.isfinite(curve.lower[:, c]).any():
            tint = {"color": figures.colour(i), "alpha": min(0.18, 0.4 / len(shown)), "lw": 0}
            band = "95 % band" + " (of new measurements, where there are data)" * view.measured
            band = band if len(views) == 1 else None
            ax.fill_between(curve.ts, curve.lower[:, c], curve.upper[:, c], label=band, **tint)
        name = figures.literal(name) if len(views) > 1 else "model"
        ax.plot(curve.ts, curve.values[:, c], label=name, **figures.line(i))
        curves.append(curve.values[:, c])
        samples.append(_observations(view, split, id, c))
    same = all(_equal(each, samples[0]) for each in samples)
    for (i, *_), each in zip(shown, samples[:1] if same else samples, strict=False):
        for part, (ts, ys) in each.items():
            mark = {"hollow": part == "test", "crowd": sum(len(t) for t, _ in each.values())}
            mark |= {"label": f"{_WORDS[part]} data"} if same else {"color": figures.colour(i)}
            figures.dots(ax, ts, ys, **mark)  # pyright: ignore[reportArgumentType]
    _mark_censored(ax, shown[0][2], split, id, column)
    if same and len(parts := list(samples[0].values())) == 2:
        edge = (parts[0][0][-1] + parts[1][0][0]) / 2
        ax.axvline(edge, color=figures.FAINT, lw=0.8, ls=(0, (2, 3)))
    observed = np.concatenate([np.zeros(0), *(ys for s in samples for _, ys in s.values())])
    sizes = [_extent(np.r_[observed, curve]) for curve in curves]
    tame = [curve for curve, size in zip(curves, sizes, strict=True) if size <= 3 * min(sizes)]
    figures.stay_near(ax, np.concatenate([observed, *tame]))
    view = shown[0][2]
    title = column + " (hidden)" * (column in view.hidden) + f", {view.id} {id}" * (not view.single)
    apart = split == "test" and not all(each.continued for *_, each in shown)
    figures.label(ax, title + " (test)" * apart, view.time)
    figures.dated(ax, view.calendar(split, id))


def _mark_censored(ax: Axes, view: View, split: str, id: str, column: str) -> None:
    for part in view.splits.values() if view.continued else [view.splits[split]]:
        if part.sides is not None and column in view.columns:
            rows, c = part.rows(id), view.columns.index(column)
            for side, mark in ((-1, "v"), (1, "^")):
                own = rows[part.sides[rows, c] == side]
                style: Any = {"color": figures.DATA, "mfc": "white", "ms": 6.5, "mew": 0.8}
                ax.plot(part.ts[own], part.observed[own, c], mark, **style)


def _observations(view: View, split: str, id: str, c: int) -> dict[str, tuple[np.ndarray, ...]]:
    if c >= len(view.columns):
        return {}
    rows = {
        name: view.splits[name].rows(id) for name in (view.splits if view.continued else [split])
    }
    return {
        name: (view.splits[name].ts[r], view.splits[name].observed[r, c])
        for name, r in rows.items()
        if len(r)
    }


def _equal(a: Mapping[str, tuple], b: Mapping[str, tuple]) -> bool:
    return a.keys() == b.keys() and all(
        np.shape(a[k]) == np.shape(b[k]) and np.allclose(a[k], b[k], 1e-12, 0, True) for k in a
    )


def _extent(values: np.ndarray) -> float:
    values = values[np.isfinite(values)]
    return float(np.ptp(values)) if len(values) else np.inf


def residuals(ax: Axes, views: Views, column: str, against: str, scaled: bool = False) -> None:
    """`against` is "time" or "predicted". They are `scaled` by the noise if every fit knows it."""
    scaled &= all(split.scaled is not None for v in views.values() for split in v.splits.values())
    log = all(view.log for view in views.values())
    shown = [(i, *pair) for i, pair in enumerate(views.items()) if column in pair[1].columns]
    _guides(ax, scaled)
    for i, name, view in shown:
        c, crowd = view.columns.index(column), sum(len(s.ts) for s in view.splits.values())
        for part, split in view.splits.items():
            own = figures.literal(name) if part == "train" else None
            figures.dots(
                ax,
                split.ts if against == "time" else split.predicted[:, c],
                (split.residuals(log)[0] * 0 + split.scaled if scaled else split.residuals(log)[0])[
                    :, c
                ],
                hollow=part == "test",
                crowd=crowd,
                color=figures.colour(i if len(views) > 1 else part == "test"),
                label=own if len(views) > 1 else _WORDS[part],
            )
    if len(views) > 1 and any("test" in view.splits for *_, view in shown):
        ax.plot([], [], "s", color=figures.DATA, mfc="none", ms=4.4, label="test")
    y = "log(observed / predicted)" if log else "observed - predicted"
    y, first = "residual / noise" if scaled else y, shown[0][2]
    figures.label(ax, column, first.time if against == "time" else "predicted", y)
    calendars = {view.calendar(split) for *_, view in shown for split in view.splits}
    figures.dated(ax, calendars.pop() if against == "time" and len(calendars) == 1 else None)


def _guides(ax: Axes, scaled: bool) -> None:
    ax.axhline(0, color=figures.FAINT, lw=0.8)
    for edge in (-1.96, 1.96) if scaled else ():
        ax.axhline(edge, color=figures.FAINT, lw=0.8, ls=(0, (2, 3)))


def predictive_check(ax: Axes, view: View, column: str) -> None:
    """Percentiles of the data, in bins of time, over the range that simulated studies give them."""
    check, c = view.check, view.columns.index(column)
    assert check is not None
    figures.dots(
        ax,
        view.splits["train"].ts,
        view.splits["train"].observed[:, c],
        crowd=1000,
        color=figures.FAINT,
    )
    for k, percentile in enumerate(PERCENTILES):
        middle = percentile == 50
        colour, name = figures.colour(middle), "median" if middle else "10th and 90th percentiles"
        low, _, high = check.simulated[c, :, k].T
        tint = {
            "color": colour,
            "alpha": 0.2,
            "lw": 0,
            "label": f"{name}, 95 % of simulations" * (k < 2),
        }
        ax.fill_between(check.times[c], low, high, **tint)
        ax.plot(
            check.times[c],
            check.observed[c, :, k],
            ".-",
            color=colour,
            label=f"{name}, observed" * (k < 2),
        )
    figures.label(ax, column, view.time)


def weighted_residuals(ax: Axes, view: View, column: str) -> None:
    check, c = view.check, view.columns.index(column)
    assert check is not None
    _guides(ax, True)
    figures.dots(ax, check.typical[:, c], check.weighted[:, c], color=figures.colour(0))
    figures.label(ax, column, "predicted at the typical values", "weighted residual")


def errors(ax: Axes, standings: Standings) -> None:
    """Each fit's training and test error. A gap between the two is the mark of overfitting."""
    entries, values = standings.entries, []
    for i, entry in enumerate(entries):
        own = [standings.error(entry, split) for split in entry.errors]
        values += [value for value in own if np.isfinite(value)]
        ax.plot(own, [i] * len(own), color=figures.colour(i), lw=1, alpha=0.4)
        for value, split in zip(own, entry.errors, strict=True):
            mark = {"marker": "o"} if split == "train" else {"marker": "s", "mfc": "white"}
            ax.plot(value, i, color=figures.colour(i), ms=6, mew=1.3, **mark)  # pyright: ignore[reportArgumentType]
        notes = ["failures"] * any(each.failed for each in entry.errors.values())
        if any(len(standings.groups(split)) > 1 for split in ("train", "test")):
            notes.append("data " + "/".join(str(s.group + 1) for s in entry.samples.values()))
        text = figures.literal(entry.name, 26 if notes else 40)
        text += f" ({', '.join(notes)})" * bool(notes)
        ax.text(0.02, i - 0.17, text, transform=ax.get_yaxis_transform(), va="bottom")
    ax.plot([], [], "o", color=figures.DATA, label="training")
    if standings.groups("test"):
        ax.plot([], [], "s", color=figures.DATA, mfc="white", label="test")
    figures.label(ax, "error", measure(standings))
    if values and 0 < 30 * min(values) < max(values):
        ax.set_xscale("log")
        ax.xaxis.set_minor_formatter("")
    else:
        ax.set_xlim(0, 1.08 * max(values, default=0.0) or 1.0)
    ax.set(yticks=[], ylim=(len(entries) - 0.6, -0.8))


def _stages(history: Sequence[Progress]) -> list[list[Progress]]:
    """The history, cut wherever the stage changes or its count starts again."""
    runs: list[list[Progress]] = []
    for line in (line for line in history if line.loss is not None):
        if not runs or line.stage != runs[-1][-1].stage or line.step < runs[-1][-1].step:
            runs.append([])
        runs[-1].append(line)
    return runs


def loss(ax: Axes, history: Sequence[Progress]) -> None:
    """The stages side by side, each as wide as the next."""
    stages, values = _stages(history)[-_MOST_STAGES:], []
    for k, lines in enumerate(stages):
        steps = np.array([line.step for line in lines], float)
        x = k + (0.8 * ((steps - steps[0]) / np.ptp(steps) - 0.5) if np.ptp(steps) else 0 * steps)
        if k % 2:
            ax.axvspan(k - 0.5, k + 0.5, color=figures.SHADE, lw=0)
        for i, (field, name) in enumerate((("loss", "training"), ("held_out", "held out"))):
            y = np.array([getattr(line, field) for line in lines], float)
            if (seen := np.isfinite(y)).any():
                mark = ".-" if seen.sum() < 30 else "-"
                ax.plot(x[seen], y[seen], mark, color=figures.colour(i), ms=4, lw=1.3, label=name)
                values += y[seen].tolist()
    if values and 0 < 10 * min(values) < max(values):
        ax.set_yscale("log")
    ax.set(title="loss", xlim=(-0.5, max(len(stages), 1) - 0.5))
    low, high = ax.get_ylim()
    if high - low < (room := 0.01 * max(abs(low), abs(high))):  # Rounding is no progress to show.
        ax.set_ylim(low - room, high + room)
    tilt = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if len(stages) > 3 else {}
    ax.set_xticks(range(len(stages)), [figures.literal(s[0].stage, 16) for s in stages], **tilt)
    ax.tick_params(axis="x", length=0)


Drawn = tuple[int, str | None, LearnedOutput]
"""A term, after its fit's place and, among several fits, that fit's name."""

_BEYOND = "extrapolated"


def against_input(ax: Axes, terms: Sequence[Drawn], label: str) -> None:
    """With several inputs, the line varies one of them, and dots show the term along the paths."""
    near = []
    for i, name, term in terms:
        input = term.labels.index(label)
        x, y, lower, upper, depth = term.sweeps[input]
        colour, several = figures.colour(i), len(term.labels) > 1
        if np.isfinite(lower).any():
            band = None if name else "95 % band"
            ax.fill_between(x, lower, upper, color=colour, alpha=0.15, lw=0, label=band)
        if several:
            dim = {"color": colour, "alpha": 0.3, "crowd": 1000, "label": "training paths"}
            figures.dots(ax, term.train[:, input], term.train[:, -1], **dim)
            far = term.test[~term.test_inside]
            figures.dots(ax, far[:, input], far[:, -1], crowd=1000, label=f"test paths, {_BEYOND}")
        ax.plot(x, y, color=colour, lw=1.1, ls=(0, (2.5, 2.5)))
        text = figures.literal(name) if name else "one input varied" if several else "learned term"
        ax.plot(x, np.where(depth > 0, y, np.nan), color=colour, lw=2, label=text)
        near += [term.train[:, -1], y[depth > 0]]
    ax.plot([], [], color=figures.FAINT, lw=1.1, ls=(0, (2.5, 2.5)), label=_BEYOND)
    figures.stay_near(ax, np.concatenate(near))
    _shade(ax, [term for *_, term in terms], label)
    figures.label(ax, terms[0][2].name, label)


def _shade(ax: Axes, terms: Sequence[LearnedOutput], label: str) -> None:
    """Greys what lies past the range of every fit, and shows how far the test paths reach."""
    each = [(term, term.labels.index(label)) for term in terms]
    seen = np.concatenate([term.train[:, input] for term, input in each])
    axis = np.concatenate([term.sweeps[input, 0] for term, input in each])
    for ends in ((axis.min(), seen.min()), (seen.max(), axis.max())):
        ax.axvspan(*ends, color=figures.SHADE, lw=0, zorder=0)
    test = np.concatenate([term.test[:, input] for term, input in each])
    if len(test) and len(terms[0].labels) == 1:
        bar = {
            "color": figures.DATA,
            "lw": 3,
            "solid_capstyle": "butt",
            "label": "range in the test",
        }
        ax.plot([test.min(), test.max()], [0.02, 0.02], transform=ax.get_xaxis_transform(), **bar)  # pyright: ignore[reportArgumentType]
    ax.set_xlim(axis.min(), axis.max())


def over_plane(ax: Axes, term: LearnedOutput, title: str) -> None:
    """A term of two inputs. The colours span its values in the region, and fade outside it."""
    x, y, values, depth = term.plane
    near = np.r_[term.train[:, -1], values[depth > 0]]
    low, high = np.nanmin(near), np.nanmax(near)
    margin = 0.01 * (abs(high) or 1.0) * (high - low <= 1e-9 * abs(high))
    levels = np.array(MaxNLocator(12, steps=[1, 2, 5, 10]).tick_values(low - margin, high + margin))
    filled = ax.contourf(x, y, values, levels, colors=_tints(levels), extend="both")
    if depth.min() < 0:
        veil = ax.contourf(x, y, depth, [depth.min() - 1, 0], colors="#ffffffb0", hatches=["///"])
        veil.set(edgecolor="#bdbdbd", linewidth=0)
        ax.contour(x, y, depth, [0], colors=figures.FAINT, linewidths=0.7)
    ax.fill([], [], fc="none", ec=figures.FAINT, hatch="////", lw=0, label=_BEYOND)
    for rows, colour, name in (
        (term.train, figures.DATA, "training paths"),
        (term.test, figures.colour(2), "test paths"),
    ):
        figures.dots(ax, rows[:, 0], rows[:, 1], color=colour, crowd=1000, alpha=0.9, label=name)
    ax.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()))
    ticks = levels[np.round(levels / (levels[1] - levels[0])) % (1 + len(levels) // 6) == 0]
    bar = ax.figure.colorbar(filled, ax=ax, pad=0.03, fraction=0.12, ticks=ticks)
    bar.outline.set_visible(False)  # pyright: ignore[reportCallIssue]
    figures.label(ax, title, *term.labels)


def _tints(levels: np.ndarray) -> list[Any]:
    """For each band and the two beyond: blue below zero and red above, deeper with size."""
    step = levels[1] - levels[0]
    middles = np.r_[levels - step / 2, levels[-1] + step / 2]
    size = np.abs(middles) - np.abs(middles).min()
    return list(colormaps["RdBu_r"](0.5 + np.sign(middles) * (0.05 + 0.35 * size / size.max())))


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
