"""Packs trajectories, or segments of them, into padded arrays."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ude.core.errors import InputError
from ude.core.forcing import Doses, Input
from ude.core.splines import sampled
from ude.data.dataset import Dataset, next_known
from ude.data.regimen import NO_RESETS, Dosing, Route, as_dosing, route_of
from ude.fitting.distributions import censored
from ude.fitting.problem.regimen import NEVER, Course, Occasions, Regimen
from ude.fitting.problem.system import StatePlan


class Piece(NamedTuple):
    """Rows `start:stop` of a trajectory, solved in one go."""

    trajectory: int
    start: int
    stop: int


class Transitions(eqx.Module):
    """For each row of each piece, the earlier row from which it is forecast."""

    t0: Float[Array, "k t"]
    y0: Float[Array, "k t n"]
    inputs: dict[str, Input]
    """Each row's own stretch of the inputs."""


class Batch(eqx.Module):
    """K pieces of similar length. Every leaf has them as its first axis."""

    piece: Int[Array, " k"]
    trajectory: Int[Array, " k"]
    opens: Bool[Array, " k"]
    """Whether a piece starts its trajectory."""
    linked: Bool[Array, " k"]
    """Whether the next piece continues it, from its last save time."""
    origin: Float[Array, " k"] | None
    """What was taken off all times, so that float32 can hold them."""
    t0: Float[Array, " k"]
    ts: Float[Array, "k t"]
    ys: Float[Array, "k t c"]
    seen: Bool[Array, "k t c"]
    first: Float[Array, "k c"]
    args: PyTree
    inputs: dict[str, Input]
    signals: dict[str, Float[Array, "k t"]]
    """The inputs at the save times."""
    doses: Doses | None
    transitions: Transitions | None = None
    regimen: Regimen | None = None
    """In place of `doses`, where those are more than boluses at known times."""
    sides: Int[Array, "k t c"] | None = None
    """-1 or 1 where a censored value lies up to or above `ys`."""
    before: Int[Array, "k t"] | None = None
    """For running totals: how many rows are earlier than each."""
    weights: Float[Array, "k t c"] | None = None
    regressors: dict[str, Float[Array, "k t"]] = eqx.field(default_factory=dict)

    def take(self, rows: Any) -> "Batch":
        return jax.tree.map(lambda a: a[rows], self)

    def showing(self, seen: Any) -> "Batch":
        return dataclasses.replace(self, seen=seen)

    def everywhere(self) -> "Batch":
        """For a free run that reports every row."""
        return dataclasses.replace(self, seen=np.ones_like(self.seen), transitions=None)


def whole(data: Dataset) -> list[Piece]:
    return [Piece(i, 0, len(t)) for i, t in enumerate(data.ts)]


def segments(data: Dataset, counts: Sequence[int]) -> list[Piece]:
    """Each trajectory in about `counts[i]` pieces. Rows that share a time stay together."""
    pieces = []
    for i, (t, count) in enumerate(zip(data.ts, counts, strict=True)):
        cuts = np.searchsorted(t, t[np.arange(count) * len(t) // count])
        edges = [*np.unique(cuts).tolist(), len(t)]
        pieces += [Piece(i, a, b) for a, b in itertools.pairwise(edges)]
    return pieces


def pack(
    data: Dataset, args: PyTree, plan: StatePlan, pieces: Sequence[Piece], shift: bool
) -> tuple[Batch, ...]:
    """One batch, or one for each class of length where padding would waste much memory."""
    for state, column in enumerate(plan.from_data):
        if column is not None and (absent := np.isnan(data.first[:, column])).any():
            raise InputError(
                f'The state "{plan.states[state]}" starts from the data, but trajectory '
                f'"{data.ids[absent.argmax()]}" has no value of "{plan.columns[column]}". Give '
                "the state a number or a guess to estimate."
            )
    _check_totals(data, plan)
    _check_regressors(data, plan)
    sizes = np.array([stop - start for _, start, stop in pieces])
    rows = np.array([piece.trajectory for piece in pieces])
    for each in (*data.inputs.values(), *data.doses.values()):
        sizes = sizes + np.array([np.size(record.ts) for record in each])[rows]
    wasteful = sizes.max() * len(sizes) > max(4 * sizes.sum(), 100_000)
    classes = np.log2(sizes).astype(int) // 2 * wasteful
    groups = [np.flatnonzero(classes == c) for c in np.unique(classes)]
    return tuple(_batch(data, args, plan, pieces, group, shift) for group in groups)


def _pad(rows: Sequence[np.ndarray], fill: float | None = None, width: int = 1) -> np.ndarray:
    """Stacks ragged rows, extending each with `fill` or with its last value."""
    lengths = np.array([len(row) for row in rows])
    steps = np.arange(max(lengths.max(), width))
    index = (np.cumsum(lengths) - lengths)[:, None] + np.minimum(steps, lengths[:, None] - 1)
    padded = np.concatenate(rows)[index]
    if fill is not None:
        padded[steps >= lengths[:, None]] = fill
    return padded


def _batch(
    data: Dataset,
    args: PyTree,
    plan: StatePlan,
    every: Sequence[Piece],
    group: np.ndarray,
    shift: bool,
) -> Batch:
    pieces = [every[k] for k in group]
    rows, starts, stops = (np.array(column) for column in zip(*pieces, strict=True))
    linked = stops < np.array([len(data.ts[i]) for i in rows])
    t0 = np.array([data.ts[i][a] if a else data.t0[i] for i, a, _ in pieces])
    ts = _pad([data.ts[i][a : b + 1] for i, a, b in pieces])
    ys = _pad([data.ys[i][a:b] for i, a, b in pieces], np.nan, ts.shape[1])
    origin = t0[:, None] * shift
    inputs, signals = {}, {}
    for name, each in data.inputs.items():
        parts = [_window(each[i], a, t[-1]) for i, a, t in zip(rows, t0, ts, strict=True)]
        knots, values = (_pad(column) for column in zip(*parts, strict=True))
        inputs[name] = Input(knots - origin, values, each[0].kind)
        signals[name] = np.array([_signal(each[i], t) for i, t in zip(rows, ts, strict=True)])
    doses, regimen, ends = None, None, np.where(linked, ts[:, -1], np.inf)
    if data.has_regimen:
        regimen = _regimen(data, plan, pieces, t0, ends, origin[:, 0])
    elif data.doses:
        parts = [_doses(data, plan, *each) for each in zip(pieces, t0, ends, strict=True)]
        when, amounts, seen_from = zip(*parts, strict=True)
        doses = Doses(_pad(when) - origin, _pad(amounts, 0.0), _pad(seen_from))
    seen, sides, weights = np.isfinite(ys), None, None
    if plan.noise or data.censored:
        codes = data.censored and _pad(
            [data.censored[i][a:b] for i, a, b in pieces], 0, ts.shape[1]
        )
        ys, sides = censored(plan.noise, ys, codes)
        _check_observations(data, plan, rows, ts, ys)
        weights = np.ones_like(ys)
        if data.weights:
            weights = _pad([data.weights[i][a:b] for i, a, b in pieces], 1.0, ts.shape[1])
    regressors = {
        name: _pad(
            [_filled(data.ts[i], each[i])[a:b] for i, a, b in pieces],
            width=ts.shape[1],
        )
        for name, each in data.regressors.items()
    }
    fields: dict[str, Any] = dict(
        piece=group,
        trajectory=rows,
        opens=starts == 0,
        linked=linked,
        origin=t0 if shift else None,
        t0=t0 - origin[:, 0],
        ts=ts - origin,
        ys=np.where(seen, ys, 1.0),
        seen=seen,
        first=np.nan_to_num(data.first[rows]),
        args=jax.tree.map(lambda a: a[rows], args),
        inputs=inputs,
        signals=signals,
        doses=doses,
        regimen=regimen,
        sides=sides * seen if sides is not None and np.any(sides * seen) else None,
        before=np.array([np.searchsorted(t, t) for t in ts]) if plan.totals else None,
        weights=weights,
        regressors=regressors,
    )
    return Batch(**fields)


def _filled(ts: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), next_known(ts, values, ts), values)


def where(data: Dataset, i: int, t: float) -> str:
    return f"at time {t:g}" + f' in trajectory "{data.ids[i]}"' * (not data.single)


def _check_observations(data: Dataset, plan: StatePlan, rows: Any, ts: Any, ys: Any) -> None:
    for c, each in enumerate(plan.noise):
        bad, need = each.family.outside(ys[..., c])
        for k, row in np.argwhere(bad):
            raise InputError(
                f'The distribution {each.distribution} needs {need}, but "{plan.columns[c]}" is '
                f"{ys[k, row, c]:g} {where(data, rows[k], ts[k, row])}. Leave that cell empty, "
                "give a `lower_limit`, or choose another distribution."
            )


def _check_regressors(data: Dataset, plan: StatePlan) -> None:
    for name, c in (pair for pair in plan.regressors if pair[1] >= 0):
        for i, values in enumerate(data.regressors[name]):
            for row in np.flatnonzero(np.isnan(values) & np.isfinite(data.ys[i][:, c])):
                raise InputError(
                    f'"{name}" is empty {where(data, i, data.ts[i][row])}, but the observation of '
                    f'"{plan.columns[c]}" there needs it. Fill it in, or leave both empty.'
                )


def _check_totals(data: Dataset, plan: StatePlan) -> None:
    if plan.totals and data.resets:
        raise InputError("An integral cannot be observed across resets or steady states.")
    for c in plan.totals:
        for i, (t, y) in enumerate(zip(data.ts, data.ys, strict=True)):
            if (np.abs(y[t == data.t0[i], c]) > 0).any():
                raise InputError(
                    f'"{plan.columns[c]}" is summed since the row before, but its value '
                    f"{where(data, i, t[0])} lies at the start, so it has no time to sum over. Set "
                    "`start` (t0= of a Dataset) to when its counting began."
                )


def _window(signal: Input, start: float, stop: float) -> tuple[np.ndarray, np.ndarray]:
    knots, values = np.asarray(signal.ts), np.asarray(signal.values)
    reach = 32 * (signal.kind == "cubic")  # A spline's pull halves, at least, with each knot.
    a = max(np.searchsorted(knots, start, "right") - 1 - reach, 0)
    b = max(np.searchsorted(knots, stop) + 1 + reach, a + 1)
    return knots[a:b], values[a:b]


def _signal(signal: Input, ts: np.ndarray) -> np.ndarray:
    return sampled(signal.kind, np.asarray(signal.ts), np.asarray(signal.values), ts)


def _doses(
    data: Dataset, plan: StatePlan, piece: Piece, start: float, end: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The doses within a piece, in order of time. An empty dose stands in for none."""
    n, ts = len(plan.states), data.ts[piece.trajectory]
    when, amounts, seen_from = [], [], []
    for state, each in data.doses.items():
        index, doses = _state_index(plan, state), each[piece.trajectory]
        times, given = np.asarray(doses.ts), doses.seen_from
        inside = (times >= start) & (times < end)
        rows = np.searchsorted(ts, times, "right") if given is None else np.asarray(given)
        when.append(times[inside])
        amounts.append(np.outer(doses.amounts[inside], np.arange(n) == index))
        seen_from.append(np.maximum(rows[inside] - piece.start, 0))
    when, amounts, seen_from = (np.concatenate(part) for part in (when, amounts, seen_from))
    if not len(when):
        return np.array([start]), np.zeros((1, n)), np.zeros(1, int)
    order = np.lexsort((seen_from, when))
    return when[order], amounts[order], seen_from[order]


def _state_index(plan: StatePlan, state: Any) -> int:
    index = plan.states.index(state) if state in plan.states else state
    if not isinstance(index, int | np.integer) or not 0 <= index < len(plan.states):
        raise InputError(
            f'Doses go to "{state}", which is not a state. States: {", ".join(plan.states)}.'
        )
    return int(index)


def _regimen(
    data: Dataset,
    plan: StatePlan,
    pieces: Sequence[Piece],
    starts: np.ndarray,
    ends: np.ndarray,
    origins: np.ndarray,
) -> Regimen:
    found = [_occasions(data, *each) for each in zip(pieces, starts, ends, strict=True)]
    width = max(len(numbers) for numbers, _ in found)
    # An occasion that is padding starts when its piece has ended, and has no row and no dose.
    for (numbers, each), piece in zip(found, pieces, strict=True):
        last = data.ts[piece.trajectory][: piece.stop + 1][-1]
        each += [(last, NEVER, 0.0, 0.0, False, last)] * (width - len(numbers))
        numbers += [-1] * (width - len(numbers))
    columns = zip(*(zip(*each, strict=True) for _, each in found), strict=True)
    at: Any = Occasions._make(map(np.array, columns))
    origins = origins[:, None]
    courses = []
    for key, records in data.doses.items():
        parts = []
        for k, piece in enumerate(pieces):
            doses = as_dosing(records[piece.trajectory], data.ts[piece.trajectory])
            for o, number in enumerate(found[k][0]):
                own = doses.take((doses.occasions == number) & (doses.ts < ends[k]))
                parts.append(_course(data, piece, route_of(key), own, at.ts[k, o], at.shifts[k, o]))
        course = jax.tree.map(lambda *rows: _pad(rows).reshape(len(pieces), width, -1), *parts)
        amounts = _pad([part.amounts for part in parts], 0.0).reshape(course.ts.shape)
        courses.append(course._replace(ts=course.ts - origins[..., None], amounts=amounts))
    routes = [
        route._replace(to=_state_index(plan, route.to)) for route in map(route_of, data.doses)
    ]
    infused = [
        bool(route.rate or route.duration or route.signal or course.durations.any())
        for route, course in zip(routes, courses, strict=True)
    ]
    at = at._replace(ts=at.ts - origins, ends=at.ends - origins)
    return Regimen(at, tuple(courses), tuple(routes), tuple(infused), bool(at.intervals.any()))


def _occasions(
    data: Dataset, piece: Piece, start: float, end: float
) -> tuple[list[int], list[Any]]:
    """For each occasion within a piece, its number in the trajectory and its `Occasions`."""
    resets = data.resets[piece.trajectory] if data.resets else NO_RESETS
    last = data.ts[piece.trajectory][-1]
    first, stop = np.sum(resets.ts < start), np.sum((resets.ts < end) & (resets.ts <= last))
    each: list[Any] = [(start, 0, np.append(0, resets.shifts)[first], 0.0, False, end)]
    for t, row, shift, interval in zip(*(field[first:stop] for field in resets), strict=True):
        anew = piece.start > 0 or t > start
        each.append((t, max(row - piece.start, 0), shift, interval, anew, end))
    # Those that end before the piece's first row leave no trace.
    seen = data.ts[piece.trajectory][piece.start]
    unseen = sum(t < seen or (t == seen and row == 0) for t, row, *_ in each[1:])
    return list(range(first + unseen, first + len(each))), each[unseen:]


def _course(
    data: Dataset, piece: Piece, route: Route, doses: Dosing, start: float, shift: float
) -> Course:
    """One occasion's doses, with the earlier ones of a steady state that may still be under way."""
    if not len(doses.ts):
        blank = Dosing(*(np.zeros(1, field.dtype) for field in doses))
        doses = blank._replace(ts=np.array([start]))
    periodic = doses.intervals > 0
    spans = doses.durations / np.where(periodic, doses.intervals, np.inf)
    earlier = np.ceil(spans * (4 if route.fraction else 1)) + 2 * bool(route.lag)
    earlier = (earlier + 16 * bool(route.rate or route.duration)) * (periodic & ~doses.ended)
    source = np.repeat(np.arange(len(doses.ts)), 1 + earlier.astype(int))
    back, doses = np.arange(len(source)) - np.searchsorted(source, source), doses.take(source)
    fields: dict[str, Any] = dict(
        ts=doses.ts - back * doses.intervals,
        amounts=doses.amounts,
        seen_from=np.maximum(doses.seen_from - piece.start, 0),
        durations=doses.durations,
        paced=doses.paced,
        ended=doses.ended,
        periodic=periodic[source],
        reach=np.where(periodic[source], (1 + earlier[source]) * doses.intervals, np.inf),
        clock=doses.ts - shift,
        signals={k: _signal(each[piece.trajectory], doses.ts) for k, each in data.inputs.items()},
    )
    return Course(**fields)
