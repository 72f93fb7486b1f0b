"""Merge one trajectory's inputs, doses and break points into the stops that an engine sees."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ude.core.splines import cubic_pieces


class Timeline(NamedTuple):
    """Times counted from `t0`, and what happens at them. Absent parts are None."""

    t0: Array
    saves: Array
    knots: tuple[tuple[Array, Array], ...]
    """Each input's times, and its values with one last axis."""
    doses: tuple[Array, Array, Array] | None
    """Times, flat amounts, and the first save that includes each."""
    breaks: tuple[Array, Array] | None
    """Counted from `t0`, and as the model sees them."""
    lags: Array | None = None


_DEGREES = {"hold": 0, "linear": 1, "cubic": 3}
_MOST_ECHOES, _DEEPEST_ECHO = 64, 4


@dataclasses.dataclass(frozen=True)
class Signal:
    """What is static of an input. In a row, it is a polynomial from the highest power down, and
    then the time that this starts from."""

    kind: str
    shape: tuple[int, ...] = ()

    @property
    def cells(self) -> int:
        return (_DEGREES[self.kind] + 1) * math.prod(self.shape) + (self.kind != "hold")


def row_size(kinds: Sequence[Signal], has_breaks: bool) -> int:
    return 2 * has_breaks + sum(signal.cells for signal in kinds)


def read_row(
    row: Array, t0: Array, elapsed: Array, kinds: Sequence[Signal], has_breaks: bool
) -> tuple[Array, list[Array]]:
    """The model's time and its inputs, from the row of the current segment."""
    t, start, values = t0 + elapsed, 2 * has_breaks, []
    if has_breaks:
        # A stage at the very end of a segment must not see the next segment's side of a switch.
        t = t + jax.lax.stop_gradient(jnp.clip(t, *jax.lax.slice_in_dim(row, 0, 2)) - t)
    for signal in kinds:
        cells, start = jax.lax.slice_in_dim(row, start, start + signal.cells), start + signal.cells
        value, *terms = cells[: len(cells) - (signal.kind != "hold")].reshape(-1, *signal.shape)
        for term in terms:
            value = value * (elapsed - cells[-1]) + term
        values.append(value)
    return t, values


def times_are_valid(line: Timeline) -> Bool[Array, ""]:
    gaps = jnp.diff(line.saves, prepend=0)
    valid = jnp.isfinite(gaps).all() & ((gaps >= 0).all() | (gaps <= 0).all())
    for times, *_ in (*line.knots, *filter(None, (line.doses, line.breaks))):
        valid &= ~jnp.isnan(times).any()
    if line.lags is not None:
        valid &= (line.lags >= 0).all() & (line.saves[-1] >= 0)
    if line.doses:
        at, amounts, _ = line.doses
        valid &= (line.saves[-1] >= 0) & ~((at < 0) & (amounts != 0).any(axis=-1)).any()
    return valid


def merge(line: Timeline, kinds: Sequence[Signal], size: int) -> tuple[Array, Array, Array]:
    """The stops, jumps and rows of a `Problem`."""
    dtype = line.saves.dtype
    # Breaks come last, so that one which shares its time with a knot keeps its own derivative.
    sources = [part[0] for part in (*line.knots, *filter(None, (line.doses, line.breaks)))]
    if line.lags is not None:
        sources.insert(len(sources) - bool(line.breaks), _echoes(line))
    if not sources:
        return jnp.zeros(0, dtype), jnp.zeros((0, size), dtype), jnp.zeros((1, 0), dtype)
    backward = line.saves[-1] < 0
    times = jnp.concatenate(sources)
    ahead = jnp.where(backward, -times, times)
    order = jnp.argsort(ahead, stable=True)
    stops = jnp.where(ahead >= 0, jnp.where(ahead < jnp.inf, times, jnp.finfo(dtype).max), 0)[order]
    source = jnp.concatenate([jnp.full(len(s), i) for i, s in enumerate(sources)])[order]

    def passed(which: int) -> Array:
        """How many of one source's times lie before each segment on the clock."""
        count = jnp.cumsum(jnp.append(False, source == which))
        return jnp.where(backward, len(sources[which]) - count, count)

    columns = _time_limits(line.breaks[1], passed(len(sources) - 1)) if line.breaks else []
    for i, (signal, (knots, values)) in enumerate(zip(kinds, line.knots, strict=True)):
        columns += _input_columns(signal.kind, knots, values, passed(i))
    if line.lags is not None:
        columns.append(jnp.tile(jax.lax.stop_gradient(line.lags), (len(times) + 1, 1)))
    rows = jnp.column_stack(columns) if columns else jnp.zeros((len(times) + 1, 0), dtype)

    jumps = jnp.zeros((len(times), size), dtype)
    if line.doses:
        at, amounts, _ = line.doses
        first = sum(len(knots) for knots, _ in line.knots)
        jumps = jumps.at[first : first + len(at)].set(jnp.where(at[:, None] >= 0, amounts, 0))
    return stops, jumps[order], rows


def _echoes(line: Timeline) -> Array:
    """The start and each dose come back after each delay as a kink, smoother every time."""
    assert line.lags is not None
    sums: list[np.ndarray] = []
    for depth in range(1, _DEEPEST_ECHO + 1):
        count = len(line.lags)
        if sums and math.comb(count + depth, depth) > _MOST_ECHOES:
            break
        chosen = itertools.combinations_with_replacement(range(count), depth)
        sums += [np.bincount(each, minlength=count) for each in chosen]
    later = jnp.sum(np.array(sums, line.lags.dtype) * line.lags, axis=1)
    origins = jnp.append(line.doses[0], 0) if line.doses else jnp.zeros(1, later.dtype)
    return jax.lax.stop_gradient(origins[:, None] + later).ravel()


def _time_limits(breaks: Array, passed: Array) -> list[Array]:
    info = jnp.finfo(breaks.dtype)
    breaks = jnp.sort(jnp.clip(jax.lax.stop_gradient(breaks), info.min / 2, info.max / 2))
    margin = 4 * info.eps * jnp.abs(breaks) + info.tiny
    return [
        jnp.append(info.min, breaks + margin)[passed],
        jnp.append(breaks - margin, info.max)[passed],
    ]


def _input_columns(kind: str, knots: Array, values: Array, passed: Array) -> list[Array]:
    order = jnp.argsort(knots, stable=True)
    left, right = order[jnp.maximum(passed - 1, 0)], order[jnp.minimum(passed, len(knots) - 1)]
    if kind == "hold":
        return [values[left]]
    gap = (knots[right] - knots[left])[:, None]
    if kind == "cubic":
        pieces = cubic_pieces(knots[order], values[order])[jnp.maximum(passed - 1, 0)]
        return [jnp.where(gap > 0, pieces, 0), values[left], knots[left]]
    slope = jnp.where(gap > 0, values[right] - values[left], 0) / jnp.where(gap > 0, gap, 1)
    return [slope, values[left], knots[left]]


def add_seen_doses(ys: Float[Array, "t d"], line: Timeline) -> Float[Array, "t d"]:
    """Add each dose to the values that are saved at its own time but after it."""
    if line.doses is None:
        return ys
    at, amounts, seen_from = line.doses
    seen = (line.saves[:, None] == at[None]) & (jnp.arange(len(ys))[:, None] >= seen_from[None])
    return ys + jnp.matmul(seen.astype(ys.dtype), amounts, precision="highest")
