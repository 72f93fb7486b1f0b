"""Decide from two windows whether each trajectory has settled, and group those that have.

Groups compare the least, greatest and mean values, and the period. Two values are the same if they
differ by less than the tolerance times the sum of their size and a tenth of the grid's. A grid that
is spread over decades, or that is narrow and far from zero, makes this finer.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, Int

from ude.analysis.attractors.features import Features

KINDS = ("point", "cycle", "irregular")
POINT, CYCLE, IRREGULAR = range(len(KINDS))
UNSETTLED, FAILED = -1, -2

# Sampling, or chance, moves each kind's features by this share of its range.
_PLAY = (0, 0.02, 0.25)
_SAME_PERIOD = 0.01
_MOST_LEVERAGE = 30  # Beyond this, the solver's error would pass for a drift.


def _in_step(a: Any, b: Any, xp: Any) -> Any:
    """Where the laps of a doubled cycle coincide, it shows half its period."""
    ratio = xp.maximum(a, b) / xp.minimum(a, b)
    return xp.abs(ratio / xp.minimum(xp.round(ratio), 4) - 1) <= _SAME_PERIOD


class Marks(NamedTuple):
    """What tells attractors apart."""

    kind: Int[np.ndarray, " n"]
    values: Float[np.ndarray, "n 3 d"]
    """Least, greatest and mean."""
    period: Float[np.ndarray, " n"]
    reach: Float[np.ndarray, "n d"]
    """How far another trajectory's values may lie, and be the same."""

    def close(self, i: int, others: "Marks", which: np.ndarray) -> Bool[np.ndarray, " k"]:
        return (np.abs(others.values[which] - self.values[i]) <= self.reach[i]).all(axis=(1, 2))

    def match(self, i: int, others: "Marks", which: np.ndarray) -> Bool[np.ndarray, " k"]:
        close = self.close(i, others, which)
        if self.kind[i] == CYCLE:
            close &= _in_step(others.period[which], self.period[i], np)
        return close & (others.kind[which] == self.kind[i])


@jax.jit
def mark(
    first: Features, second: Features, resolution: Float[Array, "n d"], leverage: float
) -> tuple[Array, ...]:
    """The fields of `Marks`. `leverage` is the whole time, over that between the two windows."""
    values, later = (jnp.stack([f.low, f.high, f.mean], axis=1) for f in (first, second))
    extent, later_extent = first.high - first.low, second.high - second.low
    change = jnp.abs(later - values)

    def within(kind: int) -> Array:
        play = _PLAY[kind] * extent
        # One state may drift while others oscillate.
        steady = change[:, 2] <= play + resolution / jnp.minimum(leverage, _MOST_LEVERAGE)
        return (steady & (change.max(axis=1) <= play + resolution)).all(axis=1)

    # A slow drift looks like rest in any short window, so it is extrapolated.
    still = jnp.maximum(jnp.maximum(extent, later_extent), change[:, 2] * leverage) <= resolution
    periodic = _in_step(first.period, second.period, jnp)
    aperiodic = jnp.isnan(first.period) & jnp.isnan(second.period)

    # An oscillation that dies away or grows has its extremes at one end of each window.
    moving, when = extent > resolution, jnp.concatenate([first.when, second.when])
    fades = ~moving | ((when < 1 / 3).all(axis=0) & (later_extent < extent))
    grows = ~moving | ((when > 2 / 3).all(axis=0) & (later_extent > extent))
    trend = jnp.abs(later_extent - extent) * leverage > _PLAY[CYCLE] * extent + resolution
    passing = (fades.all(axis=1) | grows.all(axis=1)) & trend.any(axis=1)
    lasts = moving.any(axis=1) & ~passing

    tests = [still.all(axis=1), lasts & periodic & within(CYCLE)]
    tests.append(lasts & aperiodic & within(IRREGULAR))
    kind = jnp.select(tests, [POINT, CYCLE, IRREGULAR], UNSETTLED)
    reach = jnp.asarray(_PLAY, extent.dtype)[jnp.maximum(kind, 0), None] * extent + 2 * resolution
    period = jnp.where(second.period > 1.5 * first.period, second.period, first.period)
    return kind, values, jnp.where(kind == CYCLE, period, jnp.nan), reach


def group(marks: Marks) -> tuple[Int[np.ndarray, " n"], list[int]]:
    """Each trajectory's group, or its kind if that is negative, and a typical member of each."""
    labels, typical = np.minimum(marks.kind, 0), []
    settled = np.flatnonzero(marks.kind >= 0)
    if not len(settled):
        return labels, typical
    unit = np.median(marks.reach[settled], axis=0)
    means, free = marks.values[:, 2] / unit, marks.kind >= 0
    tree = None

    def near(i: int) -> np.ndarray:
        found = settled
        if tree is not None:
            found = settled[tree.query_ball_point(means[i], max(marks.reach[i] / unit), np.inf)]
        found = found[free[found]]
        return found[marks.match(i, marks, found)]

    while free.any():
        if len(typical) == 16:  # a search of all trajectories for each of many groups is slow
            tree = scipy.spatial.KDTree(means[settled])
        members = near(int(free.argmax()))
        some = members[:: len(members) // 1000 + 1]
        if marks.kind[some[0]] == CYCLE:
            some = some[marks.period[some] > np.quantile(marks.period[some], 0.9) / 1.2]
        offsets = marks.values[some] - np.median(marks.values[some], axis=0)
        centre = some[np.abs(offsets / marks.reach[some[0]]).max(axis=(1, 2)).argmin()]
        members = np.union1d(members, near(int(centre)))
        labels[members], free[members] = len(typical), False
        typical.append(int(centre))
    return labels, typical


_SPANS = 3


class Resolution(NamedTuple):
    tolerance: float
    scale: Float[np.ndarray, " d"]
    floor: Float[np.ndarray, " d"]
    """The size of a state at zero."""
    centre: Float[np.ndarray, " d"]
    span: Float[np.ndarray, " d"]
    """Of the starts. Far from zero, as temperatures in kelvin are, it bounds a state's size."""

    @classmethod
    def of(cls, starts: Float[np.ndarray, "n d"], tolerance: float, finest: float) -> "Resolution":
        """`finest` is the least relative error that the solver can be asked for."""
        low, high = starts.min(axis=0), starts.max(axis=0)
        scale = np.maximum(-low, high)
        scale = np.where(scale > 0, scale, np.min(scale[scale > 0], initial=1))
        # Starts that are spread over decades ask about the small ones too.
        some = np.abs(starts[np.random.default_rng(0).integers(len(starts), size=4096)]).T
        small = [np.quantile(x[x > 0], 0.25) if x.any() else np.inf for x in some]
        floor = np.minimum(scale / 10, np.array(small, starts.dtype))
        span = np.maximum(high - low, scale * 100 * finest / tolerance / _SPANS)
        return cls(tolerance, scale, floor, (low + high) / 2, np.where(high > low, span, np.inf))

    @property
    def rtol(self) -> float:
        """At which the solver's error is a hundredth of the resolution."""
        return self.tolerance / 100 * float(np.min(_SPANS * self.span / self.scale, initial=1))

    def at(self, y: Any) -> Any:
        least = np.minimum if isinstance(y, np.ndarray) else jnp.minimum
        size = least(abs(y) + self.floor, _SPANS * (abs(y - self.centre) + self.span))
        return self.tolerance * size
