"""The plots of a report or a comparison, on a matplotlib axis.

Each function takes a result, a run folder, a list or dict of those, or a comparison. It draws on
`ax`, or else in a new figure, and returns the axis.
"""

from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes

from ude.api.compare import Comparison, Runs, standings_of, views_of
from ude.core.errors import InputError
from ude.models.source import suggestion
from ude.report import plots


def plot_forecast(
    fits: Runs | Comparison,
    ax: Axes | None = None,
    *,
    column: str | None = None,
    id: Any = None,
    split: str | None = None,
) -> Axes:
    """Each fit's free run of one trajectory, with its 95 % band, over the data.

    Args:
        column: A column of the data, or a hidden state. By default the first column.
        id: The trajectory. By default the first that was tested, or else the first.
        split: "train" or "test", for an id that has a separate record in each.
    """
    views = views_of(fits)
    column = _choose("column", column, (c for v in views.values() for c in v.columns + v.hidden))
    having = [view for view in views.values() if column in view.columns + view.hidden]
    present = [name for name in ("test", "train") if any(name in v.splits for v in having)]
    paths = [
        ("train" if view.continued else name, id)
        for name in (present if split is None else [_choose("split", split, present)])
        for view in having
        if name in view.splits
        for id in view.splits[name].ids
    ]
    id = _choose("id", id, (id for _, id in paths))
    split = next(name for name, other in paths if other == id)
    plots.forecast(ax := _axis(ax), views, split, id, column)
    return _explained(ax)


def plot_residuals(
    fits: Runs | Comparison,
    ax: Axes | None = None,
    *,
    column: str | None = None,
    against: str = "time",
) -> Axes:
    """Observed less predicted, in logs if every loss is, against "time" or "predicted"."""
    views = views_of(fits)
    column = _choose("column", column, (c for view in views.values() for c in view.columns))
    against = _choose("against", against, ["time", "predicted"])
    plots.residuals(ax := _axis(ax), views, column, against)
    return _explained(ax)


def plot_vpc(fit: Any, ax: Axes | None = None, *, column: str | None = None) -> Axes:
    """The visual predictive check of a fit with pooled parameters."""
    view = next(iter(views_of(fit).values()))
    if view.check is None:
        raise InputError("A visual predictive check needs a fit with a pooled parameter.")
    plots.predictive_check(ax := _axis(ax), view, _choose("column", column, view.columns))
    return _explained(ax)


def plot_term(
    fits: Runs | Comparison,
    ax: Axes | None = None,
    *,
    name: str | None = None,
    against: str | None = None,
) -> Axes:
    """A learned term over the region that the data visited, with extrapolation marked.

    Args:
        name: A network's output, such as "U" or "U[1]". By default the first.
        against: One of its inputs. By default the first, except that a term of two inputs, in one
            fit, is drawn over their plane.
    """
    views = views_of(fits)
    found = [(i, fit, t) for i, (fit, view) in enumerate(views.items()) for t in view.terms]
    if not found:
        raise InputError("There is no ude.Network or eqx.nn.MLP here, so no learned term to draw.")
    name = _choose("name", name, (t.name for *_, t in found))
    found = [(i, fit if len(views) > 1 else None, t) for i, fit, t in found if t.name == name]
    if against is None and len(found) == 1 and len(found[0][2].labels) == 2:
        plots.over_plane(ax := _axis(ax), found[0][2], name)
        return _explained(ax)
    against = _choose("against", against, (label for *_, t in found for label in t.swept))
    plots.against_input(ax := _axis(ax), [x for x in found if against in x[2].swept], against)
    return _explained(ax)


def plot_errors(fits: Runs | Comparison, ax: Axes | None = None) -> Axes:
    """Each fit's training and test error."""
    standings = standings_of(fits)
    plots.errors(ax := _axis(ax), standings)
    return _explained(ax)


def plot_loss(fit: Runs, ax: Axes | None = None) -> Axes:
    """The loss through each stage of one fit."""
    first, *others = views_of(fit).values()
    if others:
        raise InputError("Losses do not compare between fits.\nGive one fit, or use plot_errors.")
    plots.loss(ax := _axis(ax), first.history)
    return _explained(ax)


def _choose(option: str, given: Any, valid: Iterable[str]) -> str:
    valid = list(dict.fromkeys(valid))
    if given is not None and str(given) not in valid:
        raise InputError(f'{option} is "{given}".\n{suggestion(str(given), valid, "Choices")}')
    return valid[0] if given is None else str(given)


def _axis(ax: Axes | None) -> Axes:
    if ax is None:
        # Only here, since pyplot chooses a back end and keeps its figures.
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise InputError(f"ax must be one matplotlib axis, not a {type(ax).__name__}.")
    return ax


def _explained(ax: Axes) -> Axes:
    handles, labels = ax.get_legend_handles_labels()
    if len(entries := dict(zip(labels, handles, strict=True))) > 1:
        legend = ax.legend(entries.values(), entries, fontsize="small", edgecolor="none")
        for mark in legend.get_lines():
            mark.set(markersize=max(mark.get_markersize(), 4), alpha=1)
    return ax
