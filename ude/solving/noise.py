"""An Ito equation, as an ordinary model whose rates are those of a whole step.

Time is cut into *cells* of length `dt`, and each cell's Wiener increment is drawn from its number.
A save or a stop inside a cell cuts it into *pieces*, by a Brownian bridge, so the noise does not
depend on which times are saved. An engine takes one straight step over each piece.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ude.core import draws, marks
from ude.core.control import cell_of
from ude.core.errors import InputError
from ude.core.jaxprs import reached
from ude.core.problem import Field, Noise
from ude.solving import options
from ude.solving.choice import method_name
from ude.solving.closure_conversion import derived
from ude.solving.schedule import Signal, Timeline
from ude.solving.state import StateLayout, as_array, is_traced
from ude.solving.trace import Tracing

MOST_FLOAT32_CELLS = 2**21
"""Past this, the time no longer tells its cell."""
_GENERATOR = "threefry2x32"  # what it draws does not depend on how the keys are batched
_SCHEMES = ("heun", "euler", "sra1")


def with_noise(
    drift: Field,
    noise: Any,
    key: Any,
    method: Any,
    dt: Any,
    n: int | None,
    line: Timeline,
    trace: Tracing,
) -> tuple[Field, Noise]:
    """The noise's parameters join those of `trace`, and then its keys, `dt` and its indices."""
    if not callable(noise):
        raise InputError(
            f"noise must be a function (t, y, args), not {type(noise).__name__}. For a constant, "
            "write noise=lambda t, y, args: 0.1. Without noise, leave key out."
        )
    if key is None or dt is None:
        raise InputError(
            "A solve with noise needs a random key and a step size, such as "
            "key=jax.random.key(0), dt=0.01."
        )
    if not is_traced(line.saves) and np.any(line.saves[..., -1] < 0):
        raise InputError("Noise needs time to run forward, but ts falls.")
    if drift.mass or drift.lags:
        raise InputError("Noise cannot go with a delay or a singular mass matrix. Leave one out.")
    stratonovich = not isinstance(method, str) and method_name(method) == "heun"
    name = "diffrax's Heun, which is not Ito's" if stratonovich else method_name(method or "heun")
    scheme = options.choose("With noise, method", name, _SCHEMES)
    diffusion = trace(noise, functools.partial(_flatten, trace.layout))
    if scheme == "sra1" and _reads_state(diffusion):
        raise InputError('"sra1" is for noise that does not depend on the state. Use "heun".')
    dtype, processes = drift.dtype, diffusion.jaxpr.out_avals[0].shape[-1]
    dt = as_array(dt, "dt").astype(dtype)
    found = Noise(scheme, len(trace.params), not _on_cells(line, dt))
    trace.params += [_keys(_key_data(key, n), n, dtype), dt, np.arange(processes, dtype=dtype)]
    trace.axes += [None if n is None else 0, None, None]
    return _stepping(drift, diffusion, found), found


def _reads_state(field: Field) -> bool:
    jaxpr = field.jaxpr.jaxpr
    return any(var is jaxpr.outvars[0] for var in reached(jaxpr, jaxpr.invars[1:2]))


def _landings(line: Timeline) -> list[Array]:
    return [line.saves, *(part[0] for part in (*line.knots, line.doses, line.breaks) if part)]


def _on_cells(line: Timeline, dt: Any) -> bool:
    """Whether every time is known to be a whole number of steps."""
    if is_traced((_landings(line), dt)):
        return False
    cells = np.concatenate([np.ravel(times) for times in _landings(line)]) / np.asarray(dt)
    return bool(np.all(abs(cells - cells.round()) <= 2 * np.finfo(dt.dtype).eps * abs(cells)))


@functools.lru_cache(maxsize=64)
def _stepping(drift: Field, diffusion: Field, noise: Noise) -> Field:
    processes = diffusion.jaxpr.out_avals[0].shape[-1]
    time, y, row, *params = drift.inputs
    shapes = [(row.shape[0] + noise.bridged * (4 + 3 * processes),), (3, 4), (), (processes,)]
    longer, *more = (jax.ShapeDtypeStruct(shape, drift.dtype) for shape in shapes)

    def rates(time: Array, y: Array, row: Array, *params: Array) -> Array:
        def kick(time: Array, speed: Array) -> Array:
            scale = diffusion(time, y, row, params)
            return scale * speed if scale.ndim == 1 else jnp.sum(scale * speed, axis=1)

        with jax.named_scope(marks.SMOOTH):
            own = row[drift.inputs[2].shape[0] :]
            end, speed, area = jax.lax.stop_gradient(_piece(time, own, *params[noise.first :]))
            h, slope = jnp.maximum(end - time, 0), drift(time, y, row, params)
            if noise.scheme == "sra1":  # Roessler (2010)
                early, late = speed / 2 + area, speed / 2 - area
                middle = y + h * (0.75 * slope + 1.5 * kick(end, early))
                mean = (slope + 2 * drift(time + 0.75 * h, middle, row, params)) / 3
                return mean + kick(time, early) + kick(end, late)
            euler = slope + kick(time, speed)
            if noise.scheme == "euler":
                return euler
            # Only the drift is averaged. Averaging the noise too would be Stratonovich's equation.
            return euler + (drift(end, y + h * euler, row, params) - slope) / 2

    specs = (time, y, longer, *params, *diffusion.inputs[3:], *more)
    return derived((drift, diffusion, noise), rates, specs, drift.rules + diffusion.rules)


def _piece(time: Array, row: Array, keys: Array, dt: Array, indices: Array) -> tuple[Array, ...]:
    """The end of the piece that a step from this time lies in, and the Wiener processes' increments
    and space-time Levy areas over it, divided by its length."""
    cell = cell_of(time, dt, 6)  # So it is never behind an engine's.
    start, end = cell * dt, (cell + 1) * dt
    change, area = (
        jnp.sqrt(dt) * draws.normal(keys[0], cell, indices),
        draws.normal(keys[2], cell, indices),
    )
    if len(row):
        before, after, own = row[4:].reshape(3, -1)
        opens, closes = row[0] == cell, row[2] == cell
        start, end = jnp.where(opens, row[1], start), jnp.where(closes, row[3], end)
        change = jnp.where(closes, after, change) - jnp.where(opens, before, 0)
        area = jnp.where(opens, own, area)
    pace = jnp.where(end > start, 1 / (end - start), 0) if len(row) else 1 / dt
    return end, change * pace, area * jnp.sqrt(pace / 12)


def with_bridges(
    line: Timeline, kinds: tuple[Signal, ...], noise: Noise, params: list[Array]
) -> tuple[Timeline, tuple[Signal, ...]]:
    """One trajectory's, with a last input that holds the landings on either side, for `_piece`."""
    keys, dt, indices = jax.lax.stop_gradient(params[noise.first : noise.first + 3])
    times = jnp.concatenate([jnp.zeros(1, dt.dtype), *_landings(line)])
    times = jax.lax.stop_gradient(jnp.sort(jnp.clip(times, 0, line.saves[-1])))
    cells = cell_of(times, dt)
    shares = jnp.clip(times / dt - cells, 0, 1)

    def drawn(key: Array, numbers: Array) -> Array:
        return jax.vmap(draws.normal, (None, 0, None))(key, numbers, indices)

    counts = 2 * jnp.arange(len(times), dtype=dt.dtype)
    same = jnp.diff(cells, prepend=-1) == 0
    part = 1 - (1 - shares) / (1 - jnp.where(same, jnp.roll(shares, 1), 0))
    part = jnp.nan_to_num(part)[:, None]
    spread = jnp.sqrt(jnp.maximum(part * (1 - shares[:, None]), 0))
    fresh = jnp.sqrt(dt) * (part * drawn(keys[0], cells) + spread * drawn(keys[1], counts))

    def bridge(before: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return (used := row[0] * before + row[1]), used

    used = jax.lax.scan(bridge, 0 * fresh[0], (same[:, None] * (1 - part), fresh))[1]
    places = jnp.column_stack([cells, times])
    ahead = (jnp.vstack([x[1:], x[-1:]]) for x in (places, used))
    values = jnp.hstack([places, next(ahead), used, next(ahead), drawn(keys[1], counts + 1)])
    signal = Signal("hold", values.shape[1:])
    return line._replace(knots=(*line.knots, (times, values))), (*kinds, signal)


def _flatten(layout: StateLayout, value: PyTree) -> Array:
    """A vector for diagonal noise, or a matrix with a column for each Wiener process."""
    what = "The noise's result"
    leaves = layout.leaves(value, what)
    pairs = list(zip(leaves, layout.shapes, strict=True))
    widths = {leaf.shape[-1] for leaf, shape in pairs if leaf.ndim == len(shape) + 1}
    if not widths:
        if any(layout.complex):
            raise InputError(
                f"{what} needs a last axis over the Wiener processes, since the state is complex."
            )
        return layout.flatten(layout.match(value, what))
    width = max(widths)
    for leaf, shape in pairs:
        if leaf.shape != (*shape, width):
            raise InputError(
                f"{what} has shape {leaf.shape} for a state of shape {shape}. Give every leaf the "
                f"state's shape, or every leaf one more last axis, as in {(*shape, width)}."
            )
    columns = layout.tree.unflatten([jnp.moveaxis(leaf, -1, 0) for leaf in leaves])
    return layout.flatten(layout.match(columns, what, (width,)), (width,)).T


def _key_data(key: Any, n: int | None) -> Array:
    typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(key) if typed else as_array(key, "key")
    if data.dtype != np.uint32 or data.shape not in ((2,), (n, 2)):
        many = "" if n is None else f", or {n} of them"
        raise InputError(
            f"key must be one key from jax.random.key(seed), of its default kind{many}."
        )
    return data


@functools.partial(jax.jit, static_argnums=(1, 2))
def _keys(data: Array, n: int | None, dtype: np.dtype) -> Array:
    """For each trajectory: of the cells' increments, of the bridges, and of the cells' areas."""

    def three(key: Array) -> Array:
        cells, others = jax.random.split(key)
        keys = jnp.stack([cells, *jax.random.split(others)])
        return draws.key_parts(jax.random.key_data(keys), dtype)

    key = jax.random.wrap_key_data(data, impl=_GENERATOR)
    if n is not None and data.ndim == 1:
        key = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(n))
    return three(key) if n is None else jax.vmap(three)(key)
