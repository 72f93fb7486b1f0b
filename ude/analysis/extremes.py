"""`extremes`: order statistics of more draws than memory could hold."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ude.analysis.selection import GROUP, Window, largest, ranked
from ude.analysis.streams import Words, stream_keys, uniforms
from ude.core.errors import InputError, UdeError
from ude.core.jaxprs import all_equations

# The most draws in a chunk, and the most numbers in any one array that the function makes of them.
_ON_CPU, _ON_ACCELERATOR = (2**18, 2**23), (2**26, 2**28)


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


class _Chunk(NamedTuple):
    values: Float[Array, "r n"]
    top: Float[Array, "r k"]
    draws: Array
    """The number of each draw in `top`."""
    failed: Array
    """Whether any value is NaN."""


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
        devices = devices or jax.local_devices(backend=jnp.zeros(()).device.platform)  # pyright: ignore[reportAttributeAccessIssue]
        usual = _usual_chunk(function, shape, devices[0].platform)
        chunk = usual if chunk is None else _whole("chunk", chunk, 1, 2**30)
        rows, length = _even(repeats, max(chunk // n, 1)), _even(n, chunk)
        program = _make_program(function, n, length, min(k, length))
        top, draws = np.empty((repeats, k)), np.empty((repeats, k), np.uint64)
        levels, windows = np.empty((repeats, len(ranks))), []
        best = np.zeros((rows, 0)), np.zeros((rows, 0), np.uint64)

        def launches() -> Iterator[tuple[int, int, Words]]:
            for first in range(0, repeats, rows):
                keys = stream_keys(
                    seed, np.arange(first, first + rows).clip(max=repeats - 1), shape
                )
                yield from ((first, start, keys) for start in range(0, n, length))

        for (first, start, keys), part in _ahead(program, launches(), devices):
            found = jax.device_get(part._replace(values=None))  # pyright: ignore[reportArgumentType]
            if found.failed:
                raise _failure(np.asarray(part.values), keys, first, start)
            best = _merge(best, found, k) if start else (found.top, found.draws)
            here, count = slice(first, min(first + rows, repeats)), min(length, n - start)
            if length < n:
                windows = windows if start else [Window(rank, n) for rank in ranks]
                for window in windows:
                    window.add(part.values, count)
            if start + count == n:
                top[here], draws[here] = (a[: repeats - first] for a in best)
                if ranks and length == n:
                    levels[here] = ranked(part.values, ranks)[: repeats - first]
                else:
                    levels[here] = [window.result() for window in windows]
            if progress is not None:
                progress((here.stop - 1) * n + start + count, repeats * n)
    causes = uniforms(stream_keys(seed, np.arange(repeats), shape), draws, np)
    return Extremes(top, np.asarray(causes), levels)


def _whole(name: str, value: Any, low: int, high: int) -> int:
    if not isinstance(value, int | float | np.number) or not low <= value <= high or value % 1:  # pyright: ignore
        raise InputError(f"{name} must be a whole number from {low} to {high:.3g}, not {value!r}.")
    return int(value)


def _ranks(quantiles: Any, n: int) -> list[int]:
    levels = np.ravel(quantiles)
    if levels.dtype.kind not in "fiu" or not ((levels >= 0) & (levels <= 1)).all():
        raise InputError(f"quantiles must be levels from 0 to 1, not {quantiles!r}.")
    # As the decimal that was written: 0.07 of 100 is 7, and the nearest float would make it 8.
    return [n - max(math.ceil(Fraction(str(level)) * n), 1) for level in levels]


def _even(total: int, most: int) -> int:
    """The least size that covers `total` in as few parts as `most` does."""
    return -(-total // -(-total // most))


def _usual_chunk(function: Callable[[Array], Any], shape: tuple[int, ...], platform: str) -> int:
    probe = 1009  # A size that shows which arrays grow with the draws.
    try:
        trace = jax.make_jaxpr(jax.vmap(function), return_shape=True)
        jaxpr, out = trace(jax.ShapeDtypeStruct((probe, *shape), np.float64))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise InputError(
            "function must be written in JAX: jax.numpy and jax.scipy in place of NumPy, SciPy and "
            "math, and jnp.where in place of if."
        ) from error
    if getattr(out, "shape", None) != (probe,) or out.dtype.kind == "c":
        found = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape[1:])}", out)
        raise InputError(f"function must return one real number for one draw, not {found}.")
    made = (getattr(var.aval, "shape", ()) for eqn in all_equations(jaxpr) for var in eqn.outvars)
    each = max(math.prod(s) // probe for s in [(probe, *shape), *made] if math.prod(s) % probe == 0)
    draws, numbers = _ON_CPU if platform == "cpu" else _ON_ACCELERATOR
    return max(min(draws, numbers // each), 1)


def _make_program(function: Callable[[Array], Any], n: int, length: int, k: int) -> Any:
    @jax.jit
    def draw(keys: Words, start: Array) -> Array:
        # Whole groups, for a window's sake. Draws past the end repeat the last, and become -inf.
        width = length if length == n else length + -length % GROUP
        numbers, last = (
            start + jnp.arange(width, dtype=jnp.uint64),
            jnp.minimum(start + length, n) - 1,
        )
        u = uniforms(keys, jnp.minimum(numbers, last)[None])
        values = jax.vmap(function)(u.reshape(-1, *u.shape[2:])).reshape(u.shape[:2])
        return jnp.where(numbers <= last, values.astype(jnp.float64), -jnp.inf)

    # Apart, or XLA would compute the draws again for each of their uses.
    @jax.jit
    def select(values: Array, start: Array) -> tuple[Array, Array, Array]:
        failed = jnp.isnan(values).any()
        top, places = largest(values, k)
        return top, start + places.astype(jnp.uint64), failed

    def program(keys: Words, start: Any) -> _Chunk:
        values = draw(keys, start)
        return _Chunk(values, *select(values, start))

    return program


def _ahead(program: Any, launches: Iterator[Any], devices: Sequence[Any]) -> Iterator[Any]:
    """Each launch with its result, in order, while every device works on a later one."""
    waiting: collections.deque[Any] = collections.deque()
    for i, launch in enumerate(launches):
        with jax.default_device(devices[i % len(devices)]):
            waiting.append((launch, program(launch[2], np.uint64(launch[1]))))
        if len(waiting) > len(devices):
            yield waiting.popleft()
    yield from waiting


def _merge(best: tuple[Any, Any], found: _Chunk, k: int) -> tuple[np.ndarray, np.ndarray]:
    values, draws = np.hstack([best[0], found.top]), np.hstack([best[1], found.draws])
    order = np.argsort(-values, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(values, order, 1), np.take_along_axis(draws, order, 1)


def _failure(values: np.ndarray, keys: Words, first: int, start: int) -> UdeError:
    row, place = np.argwhere(np.isnan(values))[0]
    u = uniforms(keys, np.array([[start + place]], np.uint64), np)[row, 0]
    return UdeError(
        f"function gave NaN for u = {u.tolist()} (draw {start + place} of repeat {first + row}). "
        "If a solve failed there, say what that counts as: jnp.where(sol.ok, value, jnp.inf)."
    )
