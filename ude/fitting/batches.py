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
from ude.data.dataset import Dataset
from ude.fitting.system import Plan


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
    data: Dataset, args: PyTree, plan: Plan, pieces: Sequence[Piece], shift: bool
) -> tuple[Batch, ...]:
    """One batch, or one for each class of length where padding would waste much memory."""
    for state, column in enumerate(plan.from_data):
        if column is not None and (absent := np.isnan(data.first[:, column])).any():
            raise InputError(
                f'The state "{plan.states[state]}" starts from the data, but trajectory '
                f'"{data.ids[absent.argmax()]}" has no value of "{plan.columns[column]}". Give '
                "the state a number or a guess to estimate."
            )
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
    data: Dataset, args: PyTree, plan: Plan, every: Sequence[Piece], group: np.ndarray, shift: bool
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
    doses = None
    if data.doses:
        ends = np.where(linked, ts[:, -1], np.inf)
        parts = [_doses(data, plan, *each) for each in zip(pieces, t0, ends, strict=True)]
        when, amounts, seen_from = zip(*parts, strict=True)
        doses = Doses(_pad(when) - origin, _pad(amounts, 0.0), _pad(seen_from))
    seen = np.isfinite(ys)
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
    )
    return Batch(**fields)


def _window(signal: Input, start: float, stop: float) -> tuple[np.ndarray, np.ndarray]:
    knots, values = np.asarray(signal.ts), np.asarray(signal.values)
    a, b = max(np.searchsorted(knots, start, "right") - 1, 0), np.searchsorted(knots, stop) + 1
    return knots[a : max(b, a + 1)], values[a : max(b, a + 1)]


def _signal(signal: Input, ts: np.ndarray) -> np.ndarray:
    knots, values = np.asarray(signal.ts), np.asarray(signal.values)
    if signal.kind == "linear":
        return np.interp(ts, knots, values)
    return values[np.maximum(np.searchsorted(knots, ts, "right") - 1, 0)]


def _doses(
    data: Dataset, plan: Plan, piece: Piece, start: float, end: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The doses within a piece, in order of time. An empty dose stands in for none."""
    n, ts = len(plan.states), data.ts[piece.trajectory]
    when, amounts, seen_from = [], [], []
    for state, each in data.doses.items():
        index = plan.states.index(state) if state in plan.states else state
        if not isinstance(index, int | np.integer) or not 0 <= index < n:
            raise InputError(
                f'Doses go to "{state}", which is not a state. States: {", ".join(plan.states)}.'
            )
        doses = each[piece.trajectory]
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
