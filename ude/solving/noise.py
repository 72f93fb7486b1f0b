"""Check and trace the noise of a solve, and give each trajectory its key."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ude.core.errors import InputError
from ude.core.problem import Field, Plan
from ude.solving import options
from ude.solving.schedule import Timeline
from ude.solving.state import StateLayout, as_array, is_traced
from ude.solving.trace import Tracing

GENERATOR = "threefry2x32"  # what it draws does not depend on how the keys are batched


def plan_noise(
    field: Field,
    engine: str,
    method: Any,
    fixed: bool,
    max_steps: int,
    noise: Any,
    key: Any,
    n: int | None,
    line: Timeline,
    trace: Tracing,
) -> tuple[Plan, str]:
    """The plan, and the reason for its engine. The keys join the parameters of `trace`."""
    if not callable(noise):
        raise InputError(
            f"noise must be a function (t, y, args), not {type(noise).__name__}. For a constant, "
            "write noise=lambda t, y, args: 0.1. Without noise, leave key out."
        )
    if key is None or not fixed:
        raise InputError(
            "A solve with noise needs a random key and a step size, such as "
            "key=jax.random.key(0), dt=0.01."
        )
    if not is_traced(line.saves) and np.any(line.saves[..., -1] < 0):
        raise InputError("Noise needs time to run forward, but ts falls.")
    reason = options.refuse_fused(engine, "noise")
    method = options.choose("With noise, method", method or "heun", ("heun", "euler"))
    diffusion = trace(noise, functools.partial(_flatten, trace.layout))
    trace.params.append(_key_data(key, n))
    trace.axes.append(None if n is None else 0)
    return Plan(field, "diffrax", (method,), True, max_steps, noise=diffusion), reason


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
    return _fold_in(data, n) if n is not None and data.ndim == 1 else data


@functools.partial(jax.jit, static_argnums=1)
def _fold_in(data: Array, n: int) -> Array:
    key = jax.random.wrap_key_data(data, impl=GENERATOR)
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(n)))
