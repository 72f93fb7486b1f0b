"""Exact order statistics of values that arrive in pieces. Ranks count from the largest, from 0."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ude.core.errors import UdeError

GROUP = 128
_SIGMAS = 8  # The chance that a window loses its rank is about 1e-15 for each time it narrows.


def largest(values: Float[Array, "r n"], k: int) -> tuple[Float[Array, "r k"], Int[Array, "r k"]]:
    """As `lax.top_k`, which sorts float64 rows whole. The first of equal values wins.

    The k largest lie in the k groups with the largest maxima, so only those groups are sorted.
    """
    rows, n = values.shape
    size = GROUP if k == 1 else min(GROUP, 1 << (n // k).bit_length() // 2)
    if size < 4 or n <= size:
        if k == 1:
            return values.max(axis=1, keepdims=True), values.argmax(axis=1, keepdims=True)
        top, places = jax.lax.top_k(values, k)
        return top, places.astype(int)
    padded = jnp.pad(values, ((0, 0), (0, -n % size)), constant_values=-jnp.inf)
    groups = padded.reshape(rows, -1, size)
    chosen = jnp.sort(largest(groups.max(axis=2), k)[1], axis=1)
    members = jnp.take_along_axis(groups, chosen[:, :, None], axis=1).reshape(rows, -1)
    top, places = largest(members, k)
    return top, jnp.take_along_axis(chosen, places // size, axis=1) * size + places % size


def _on_host(values: Array) -> bool:
    """There NumPy can read the array in place, and it selects many times faster than XLA does."""
    return next(iter(values.devices())).platform == "cpu"


@jax.jit
def _sorted_at(values: Array, places: Array) -> Array:
    return jnp.sort(values, axis=1, stable=False)[:, places]


def ranked(values: Float[Array, "r n"], ranks: list[int]) -> Float[np.ndarray, "r ranks"]:
    places = values.shape[1] - 1 - np.array(ranks)
    if _on_host(values):
        return np.sort(np.asarray(values), axis=1)[:, places]
    return np.asarray(_sorted_at(values, places))


@jax.jit
def _census(values: Array, low: float, high: float) -> tuple[Array, Array]:
    tests = (values > high, values == high, (values > low) & (values < high), values == low)
    counts = [test.reshape(-1, GROUP).sum(axis=1, dtype=jnp.int32) for test in tests]
    return jnp.stack([count.sum() for count in counts]), jnp.cumsum(counts[2])


@functools.partial(jax.jit, static_argnums=4)
def _gather(values: Array, low: float, high: float, running: Array, most: int) -> Array:
    """The groups that hold the first `most` values between the ends are searched for them."""
    wanted = jnp.arange(most)
    group = jnp.minimum(jnp.searchsorted(running, wanted, side="right"), len(running) - 1)
    rows = values.reshape(-1, GROUP)[group]
    later = jax.lax.cumsum(((rows > low) & (rows < high)).astype(jnp.int32), 1, reverse=True)
    place = jnp.sum(later >= (running[group] - wanted)[:, None], axis=1) - 1
    return jnp.take_along_axis(rows, place[:, None], axis=1)[:, 0]


def _between(values: Array, low: float, high: float) -> tuple[int, int, np.ndarray, int]:
    """How many values are above `high` and at it, those between the ends, and how many at `low`."""
    if _on_host(values):
        flat = np.asarray(values).ravel()
        above = flat > high
        near = flat[(flat >= low) & ~above]
        inside = near[(near > low) & (near < high)]
        counts = [int(np.count_nonzero(test)) for test in (above, near == high, near == low)]
        return counts[0], counts[1], inside, counts[2]
    counts, running = _census(values, low, high)
    above, at_high, count, at_low = np.asarray(counts).tolist()
    # Few sizes, so that few programs are compiled.
    most = max(1 << -(-count.bit_length() // 3) * 3, 4096)
    inside = np.asarray(_gather(values, low, high, running, most))[:count] if count else np.zeros(0)
    return above, at_high, inside, at_low


class Window:
    """Finds one rank among `total` values in a single pass, after Munro and Paterson.

    The values are independent draws, so those seen so far show where the rank will fall. Only the
    values near that place are kept, about 8 times the root of their number; the rest are counted.
    Equal values at the window's ends are counted too, so ties take no memory.
    """

    def __init__(self, rank: int, total: int) -> None:
        self.rank, self.total, self.seen = rank, total, 0
        self.low, self.high = -np.inf, np.inf
        self.above, self.at_high, self.at_low = 0, 0, 0
        self.inside: list[np.ndarray] = []

    def add(self, values: Float[Array, "1 n"], count: int) -> None:
        """The first `count` values are draws, and the rest are -inf."""
        first, self.seen = not self.seen, self.seen + count
        upper, lower = self._reach()
        if first:
            high, low = ranked(values, [max(upper, 0), min(lower, count - 1)])[0].tolist()
            self.high, self.low = high if upper >= 0 else np.inf, low if lower < count else -np.inf
        above, at_high, inside, at_low = _between(values, self.low, self.high)
        self.above, self.at_high = self.above + above, self.at_high + at_high
        self.at_low += at_low * (self.low < self.high)
        self.inside.append(inside)
        if sum(map(len, self.inside)) > 1.5 * (lower - upper) or len(self.inside) > 256:
            self._narrow(upper, lower)

    def result(self) -> float:
        values, ends = self._in_order()
        if not self.above <= self.rank < ends[-1]:
            raise UdeError("A quantile left the range that was kept for it. Try another seed.")
        return float(values[np.searchsorted(ends, self.rank, "right")])

    def _reach(self) -> tuple[int, int]:
        """The ranks among the values so far between which the final answer lies."""
        share = (self.rank + 0.5) / self.total
        margin = _SIGMAS * math.sqrt(self.seen * share * (1 - share)) + 30
        return math.floor(self.seen * share - margin), math.ceil(self.seen * share + margin)

    def _in_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The window's values from high to low, and how many values are at or above each."""
        inside = np.sort(np.concatenate(self.inside))[::-1]
        counts = np.r_[self.at_high, np.ones(len(inside), int), self.at_low]
        return np.r_[self.high, inside, self.low], self.above + np.cumsum(counts)

    def _narrow(self, upper: int, lower: int) -> None:
        values, ends = self._in_order()
        high, low = values[np.searchsorted(ends, [upper, lower], "right").clip(max=len(ends) - 1)]
        self.high, self.low = float(high if upper >= 0 else self.high), float(low)
        counts = np.diff(ends, prepend=self.above)
        self.above += int(counts[values > self.high].sum())
        self.at_high = int(counts[values == self.high].sum())
        self.at_low = int(counts[values == self.low].sum()) * (self.low < self.high)
        self.inside = [values[(values > self.low) & (values < self.high)]]
