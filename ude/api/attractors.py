"""`attractors`: where a model's trajectories end up, and from which starts."""

import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int, PyTree
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from ude.analysis.attractors.grouping import CYCLE, FAILED, KINDS, POINT, UNSETTLED
from ude.analysis.attractors.starts import Starts, from_grid, from_tree
from ude.analysis.attractors.sweep import Sweep, SweepResult
from ude.analysis.usage import Usage
from ude.api.result import Result, outcome_of
from ude.core.errors import InputError, UdeWarning
from ude.core.solution import Status
from ude.models.equations import Equations
from ude.models.parameters import unwrap
from ude.models.source import suggestion
from ude.models.switches import plan_breaks
from ude.report import plots
from ude.runs import forward, schema
from ude.solving.options import choose
from ude.solving.state import StateLayout, as_array

_MOST_DESCRIBED = 8


class Basins:
    """The attractors that a sweep found, the commonest first. Printing it describes them."""

    def __init__(
        self,
        found: SweepResult,
        starts: Starts,
        window: np.ndarray,
        usage: pd.DataFrame,
        device: str,
    ) -> None:
        self._found, self._starts, self._window = found, starts, window
        self.engine, self.device = found.engine, device
        self.usage = usage
        """Over the sweep: seconds, the share of the time that the device was busy, megabytes."""

    def __len__(self) -> int:
        return len(self._found.marks.kind)

    @property
    def labels(self) -> Int[np.ndarray, "..."]:
        """Each start's attractor, in the grid's shape: -1 if it is unsettled, -2 if it failed."""
        return self._found.labels.reshape(self._starts.shape)

    @property
    def starts(self) -> pd.DataFrame:
        """One row for each start, in the order of `labels.ravel()`."""
        return pd.DataFrame(self._starts.values, columns=pd.Index(self._starts.names))

    @property
    def unsettled(self) -> int:
        return int(np.sum(self.labels == UNSETTLED))

    @property
    def failed(self) -> int:
        return int(np.sum(self.labels == FAILED))

    @property
    def traces(self) -> Float[np.ndarray, "k t d"]:
        """One trajectory over the window for each of the first 64 attractors."""
        return self._found.traces

    def to_frame(self) -> pd.DataFrame:
        """One row for each attractor. `fraction` is its share of all the starts."""
        marks, labels = self._found.marks, self._found.labels
        counts = np.bincount(labels[labels >= 0], minlength=len(self))
        table: dict[str, Any] = {"kind": [KINDS[kind] for kind in marks.kind], "starts": counts}
        table |= {"fraction": counts / len(labels), "period": marks.period}
        for d, name in enumerate(self._starts.names):
            for i, feature in enumerate(("min", "max", "mean")):
                table[f"{name}_{feature}"] = marks.values[:, i, d]
        return pd.DataFrame(table).rename_axis("attractor")

    def __repr__(self) -> str:
        found, total = self._found, self.labels.size
        lines = [f"{len(self):,} attractor{'s' * (len(self) != 1)} from {total:,} starts."]
        for i, (kind, values, period, _) in enumerate(zip(*found.marks, strict=True)):
            if i == _MOST_DESCRIBED:
                lines.append(
                    f"And {len(self) - i:,} more. So many usually means a conserved quantity."
                )
                break
            head = KINDS[kind] + f" of period {period:.6g}" * bool(kind == CYCLE)
            lines.append(f"{i}: {head}, from {np.mean(found.labels == i):.2%} of the starts")
            for name, (low, high, mean) in zip(self._starts.names, values.T, strict=True):
                span = f"from {low:.6g} to {high:.6g}, mean " * bool(kind != POINT)
                lines.append(f"     {name}: {span}{mean:.6g}")
        if moving := self.unsettled - found.unstable:
            fix = "Try a later, longer or finer window."
            lines.append(f"Unsettled: {moving:,} are still changing. {fix}")
        if found.unstable:
            lines.append(f"Unsettled: {found.unstable:,} stay on an unstable point or orbit.")
        codes, counts = np.unique(found.status[found.labels == FAILED], return_counts=True)
        lines += [f"Failed: {n:,} ({Status(c)})." for c, n in zip(codes, counts, strict=True)]
        return "\n".join([*lines, *found.diagnostics])

    def plot_basins(
        self, x: str, y: str, *, at: Mapping[str, float] | None = None, ax: Axes | None = None
    ) -> Axes:
        """Colour the starts by attractor, over two states.

        `at` slices other states at the grid's value nearest to the one given. Over those that it
        leaves out, the colours are mixed.
        """
        values, chosen, title = self._starts.values, np.ones(self.labels.size, bool), []
        for name, value in (at or {}).items():
            column = values[:, self._index(name)]
            nearest = column[np.abs(column - value).argmin()]
            chosen &= column == nearest
            title.append(f"{name} = {nearest:g}")
        points, ax = values[chosen][:, [self._index(x), self._index(y)]], _axis(ax)
        plots.plot_basins(ax, points, self._found.labels[chosen], [x, y])
        ax.set_title(", ".join(title), parse_math=False)
        return ax

    def plot_traces(self, y: str, *, x: str | None = None, ax: Axes | None = None) -> Axes:
        """One state on each attractor, over the window or against the state `x`."""
        ys = self.traces[..., self._index(y)]
        xs = self._window if x is None else self.traces[..., self._index(x)]
        ax = _axis(ax)
        plots.plot_traces(ax, np.broadcast_to(xs, ys.shape), ys, [x or "t", y])
        return ax

    def plot_usage(self, *, ax: Axes | None = None) -> Axes:
        ax = _axis(ax)
        plots.plot_usage(ax, self.usage, self.device.upper())
        return ax

    def _index(self, name: str) -> int:
        names = self._starts.names
        if name not in names:
            raise InputError(f'"{name}" is not a state. {suggestion(name, names, "States")}')
        return names.index(name)


def _axis(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots()[1]


_FEWEST_TIMES = 10


def attractors(
    model: Any,
    grid: Mapping[str, ArrayLike] | None = None,
    *,
    window: ArrayLike,
    starts: PyTree = None,
    states: Sequence[str] | None = None,
    args: PyTree = None,
    t0: float = 0.0,
    until: float | None = None,
    tolerance: float = 1e-3,
    progress: bool = False,
    breaks: ArrayLike | None = None,
    method: Any = None,
    rtol: float | None = None,
    atol: Any = None,
    dt: float | None = None,
    max_steps: int | None = None,
    engine: str = "auto",
    precision: str = "float64",
    device: str = "auto",
) -> Basins:
    """Solve `model(t, y, args)` from many starts, and group them by the attractor that they reach.

    Args:
        model: A function or module, or the `Result` of a fit.
        grid: Each state's name and its initial values. Every combination is a start, and `y` is a
            vector in this order. A model from a config is matched by name.
        window: The rising times, after the transient, at which each trajectory is sampled. It
            should span five periods or more, and resolve the fastest spike.
        starts: In place of `grid`: any states, with a leading axis as in `solve_ensemble`.
        states: Names for the numbers of `y`, in order.
        args: The model's third argument, the same for every start.
        until: Where a second window of the same length ends. A trajectory has settled if the two
            agree. By default it follows the first at once.
        tolerance: Values that differ by less than this share of their size count as the same.
        progress: Whether to print the progress and the machine's use to stderr.

    The other options are those of `fit`, but `rtol` is by default at most `tolerance / 100`.
    """
    model, own_states = _model_of(model, args, grid)
    states = own_states if states is None else states
    if (grid is None) == (starts is None):
        raise InputError("Give the initial values either as grid, or as starts=.")
    precision = choose("precision", precision, ("float64", "float32"))
    with jax.enable_x64():
        flat = (
            from_tree(starts, states, precision)
            if grid is None
            else from_grid(grid, states, precision)
        )
    times = _read_window(window, t0, until)
    if not 0 < tolerance < 1:
        raise InputError(f"tolerance is a share, between 0 and 1, but it is {tolerance!r}.")
    place = schema.SolverKeys.model_construct(
        device=choose("device", device, ("auto", "cpu", "gpu"))
    )
    with forward.on_device(place) as chosen, Usage(chosen) as usage:
        if atol is not None and jax.tree.structure(atol) != jax.tree.structure(0):
            atol = flat.layout.flatten(flat.layout.match(atol, "atol"))
        end = times[-1] if until is None else until
        if breaks is None and isinstance(model, Equations):
            switches = plan_breaks(model, {}, t0, max(end, 2 * times[-1] - times[0]))
            breaks = None if switches is None else np.asarray(switches(model, args))
        options = {"method": method, "rtol": rtol, "atol": atol, "dt": dt, "max_steps": max_steps}
        options |= {"engine": engine, "breaks": breaks}
        rate = _Flat(unwrap(model), args, flat.layout)
        report = _printer(usage, chosen.platform) if progress else lambda _: None
        sweep = Sweep(rate, flat.values, flat.names, t0, times, end, tolerance, options, report)
        found = sweep.find()
    for message in found.diagnostics:
        warnings.warn(message, UdeWarning, stacklevel=2)
    return Basins(found, flat, times, usage.frame(), chosen.platform)


class _Flat(eqx.Module):
    """The model, on a flat state."""

    model: Any
    args: PyTree
    layout: StateLayout = eqx.field(static=True)

    def __call__(self, t: Any, y: Any, _: None) -> Any:
        rates = self.model(t, self.layout.unflatten(y), self.args)
        return self.layout.flatten(self.layout.match(rates, "The model's result"))


def _model_of(model: Any, args: PyTree, grid: Any) -> tuple[Any, Sequence[str] | None]:
    """The right-hand side, and the order of its states where that is known."""
    states = None
    if isinstance(model, Result):
        record = outcome_of(model).record
        model, states = record.model, record.states
        if isinstance(grid, Mapping) and set(grid).isdisjoint(states):
            states = None
    if not isinstance(model, Equations):
        return model, states
    own = [name for name, value in unwrap(model.parameters).items() if np.ndim(value)]
    if missing := [n for n in (*own, *model.uses("covariate")) if n not in (args or {})]:
        raise InputError(
            f"{missing[0]} differs between the model's trajectories. Choose one value for the "
            f'sweep, as in args={{"{missing[0]}": 1.0}}.'
        )
    if model.system.triggers or model.system.noise:
        raise InputError("A sweep cannot follow a model with events or noise. Use `ude simulate`.")
    if model.system.algebraic or model.system.delayed:
        raise InputError("A sweep cannot follow constraints or a delay. Use `ude simulate`.")
    if inputs := model.uses("input"):
        raise InputError(
            f"The model is driven by the measured input {inputs[0]}, so it has no attractors of "
            "its own. Write that input as a constant, or as an expression of t."
        )
    return model, model.system.states


def _read_window(window: ArrayLike, t0: float, until: float | None) -> np.ndarray:
    times = np.asarray(as_array(window, "window"), np.float64)
    if times.ndim != 1 or len(times) < _FEWEST_TIMES:
        raise InputError(
            f"window lists the times to sample, at least {_FEWEST_TIMES} of them, "
            "as in numpy.arange(900, 1000, 0.1)."
        )
    if not (np.isfinite([*times, t0]).all() and times[0] > t0 and (np.diff(times) > 0).all()):
        raise InputError(f"The window's times must rise, and begin after the start, at {t0:g}.")
    if until is not None and not times[-1] <= until < np.inf:
        raise InputError(f"until is {until:g}, but the window only ends at {times[-1]:g}.")
    return times


def _printer(usage: Usage, platform: str) -> Callable[[float], None]:
    def report(share: float) -> None:
        line = f"{time.perf_counter() - usage.began:6.1f} s  {share:4.0%}"
        _, busy, megabytes = usage.samples[-1] if usage.samples else (np.nan,) * 3
        line += f"  {platform.upper()} {busy:.0%} busy" * bool(np.isfinite(busy))
        line += f"  {megabytes:,.0f} MB" * bool(np.isfinite(megabytes))
        print(line, file=sys.stderr)

    return report
