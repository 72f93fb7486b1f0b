"""`extremes`: order statistics of more draws than memory could hold."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ude.analysis.chunks import (
    ChunkRange,
    Summary,
    evaluate,
    stream_keys,
    uniforms,
    usual_chunk,
    width_of,
)
from ude.analysis.selection import Window, ranked
from ude.core.errors import InputError, UdeError


@dataclasses.dataclass(frozen=True)
class Extremes:
    """NumPy float64 arrays with a row for each repeat."""

    largest: Float[np.ndarray, "repeats k"]
    """From the largest down."""
    uniforms: Float[np.ndarray, "repeats k *shape"]
    """The `u` that gave each of them."""
    quantiles: Float[np.ndarray, "repeats q"]

    @property
    def max(self) -> Float[np.ndarray, " repeats"]:
        return self.largest[:, 0]


def extremes(
    function: Callable[[Array], Any],
    n: int | float,
    *,
    shape: int | Sequence[int] = (),
    repeats: int | float = 1,
    k: int = 1,
    quantiles: float | Sequence[float] = (),
    seed: int = 0,
    chunk: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Extremes:
    """The k largest values and exact quantiles of `n` draws of `function(u)`, in each repeat.

    `u` is uniform on (0, 1) and always float64, whatever JAX's x64 setting. It depends only on the
    seed and on the numbers of the repeat and of the draw.

    Args:
        function: Makes one number from one `u`, in JAX: an inverse CDF, or a whole `ude.solve`.
        shape: The shape of `u`, for a draw that takes several independent uniform numbers.
            It must cover every index that the function takes.
        repeats: Independent sets of `n` draws.
        quantiles: Levels in [0, 1]. The level q gives the `ceil(q n)`-th smallest draw.
        chunk: Draws that a device holds at once. By default it follows the function's memory.
        devices: Those that share the work. By default all of the default device's kind.
        progress: Called with the draws that are done, and their total.
    """
    n, repeats = _whole("n", n, 1, 2**62), _whole("repeats", repeats, 1, 2**32)
    k, seed = _whole("k", k, 1, n), _whole("seed", seed, 0, 2**64 - 1)
    shape = tuple(_whole("shape", size, 1, 2**31) for size in np.atleast_1d(shape).tolist())
    ranks = _ranks(quantiles, n)
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        devices = devices or jax.local_devices(backend=jnp.zeros(()).devices().pop().platform)
        devices = devices if isinstance(devices, Sequence) else [devices]
        usual = usual_chunk(function, shape, devices[0].platform)
        chunk = usual if chunk is None else _whole("chunk", chunk, 1, 2**30)
        # A chunk is either several whole repeats, or a part of one.
        rows, length = _even(repeats, max(chunk // n, 1)), _even(n, chunk)
        size, places = (
            (rows, width_of(length, n), *shape),
            _places(seed, shape, repeats, rows, n, length),
        )
        top, draws = np.empty((repeats, k)), np.empty((repeats, k), np.uint64)
        levels, windows, best = np.empty((repeats, len(ranks))), [], None
        for place, values, summary in evaluate(function, size, min(k, length), places, devices):
            summary = jax.device_get(summary)
            if summary.failed:
                raise _failure(np.asarray(values), place)
            best = _merge(best, summary, k) if best and place.start else summary
            if length < n:
                windows = windows if place.start else [Window(rank, n) for rank in ranks]
                for window in windows:
                    window.add(values, place.stop - place.start)
            count = min(rows, repeats - place.first)
            if place.stop == n:
                here = slice(place.first, place.first + count)
                top[here], draws[here] = best.top[:count], best.draws[:count]
                if ranks:
                    levels[here] = [w.result() for w in windows] or ranked(values, ranks)[:count]
            if progress is not None:
                progress((place.first + count - 1) * n + place.stop, repeats * n)
    causes = uniforms(stream_keys(seed, np.arange(repeats), shape), draws, np)
    return Extremes(top, np.asarray(causes), levels)


def _whole(name: str, value: Any, low: int, high: int) -> int:
    real = isinstance(value, int | float | np.integer | np.floating)
    if not real or not low <= value <= high or value % 1:
        raise InputError(f"{name} must be a whole number from {low} to {high:.3g}, not {value!r}.")
    return int(value)


def _ranks(quantiles: Any, n: int) -> list[int]:
    levels = np.ravel(quantiles)
    if levels.dtype.kind not in "fiu" or not ((levels >= 0) & (levels <= 1)).all():
        raise InputError(f"quantiles must be levels from 0 to 1, not {quantiles!r}.")
    # As the level that was meant: 0.07 of 100 is 7, and the nearest float would make it 8.
    counts = [Fraction(str(level)) * n for level in levels]
    whole = [round(c) if abs(c - round(c)) < c / 2**50 else math.ceil(c) for c in counts]
    return [n - max(count, 1) for count in whole]


def _even(total: int, most: int) -> int:
    """The least size that covers `total` in as few parts as `most` does."""
    return -(-total // -(-total // most))


def _places(
    seed: int, shape: tuple[int, ...], repeats: int, rows: int, n: int, length: int
) -> Iterator[ChunkRange]:
    for first in range(0, repeats, rows):
        keys = stream_keys(seed, np.arange(first, first + rows).clip(max=repeats - 1), shape)
        for start in range(0, n, length):
            yield ChunkRange(first, keys, start, min(start + length, n))


def _merge(old: Summary, new: Summary, k: int) -> Summary:
    values, draws = np.hstack([old.top, new.top]), np.hstack([old.draws, new.draws])
    order = np.argsort(-values, axis=1, kind="stable")[:, :k]
    return Summary(np.take_along_axis(values, order, 1), np.take_along_axis(draws, order, 1), False)


def _failure(values: np.ndarray, place: ChunkRange) -> UdeError:
    row, column = np.argwhere(np.isnan(values))[0].tolist()
    u = uniforms(place.keys, np.array([[place.start + column]], np.uint64), np)[row, 0]
    return UdeError(
        f"function gave NaN for u = {u.tolist()} (draw {place.start + column} of repeat "
        f"{place.first + row}). If a solve failed there, say what that counts as: "
        "jnp.where(sol.ok, value, jnp.inf)."
    )
