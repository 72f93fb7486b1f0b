"""Give each device a share of a primitive's batch, by `shard_map`.

Each device runs its own loop to its own end, and no collective is inside it. Left to XLA's
partitioner, every step of every device would wait on a collective for the loop's condition.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from ude.solving.batching import Mask

_WHOLE = PartitionSpec()


def split(
    bind: Callable[..., Sequence[Array]],
    mesh: AbstractMesh,
    trail: range,
    results: Sequence[Mask],
    *operands: Array,
    shape: tuple[int, ...],
    masks: tuple[Mask, ...],
) -> list[Array]:
    """Split one axis of the batch. A result that lacks that axis is summed over the devices.

    `trail` holds the indices of the operands that are the solve's trail, for a derivative.
    """
    if not shape or 0 in shape:
        alike = functools.partial(bind, shape=shape, masks=masks)
        return _shard_map(alike, mesh, [_WHOLE] * len(masks), [_WHOLE] * len(results), operands)
    names, shares = mesh.axis_names, [-(-length // mesh.size) for length in shape]
    axis = min(range(len(shape)), key=lambda a: (shares[a] / shape[a], -shape[a]))
    length, missing = shape[axis], shares[axis] * mesh.size - shape[axis]

    def spec(mask: Mask) -> PartitionSpec:
        return PartitionSpec(*[None] * sum(mask[:axis]), names) if mask[axis] else _WHOLE

    def pad(index: int, x: Array, mask: Mask) -> Array:
        if not missing or not mask[axis]:
            return x
        at = sum(mask[:axis])
        copies = jnp.repeat(jax.lax.slice_in_dim(x, length - 1, length, axis=at), missing, at)
        # Copies that have reached no save add nothing to a sum.
        return jnp.concatenate([x, jnp.zeros_like(copies) if index in trail else copies], at)

    def on_device(*values: Array) -> list[Array]:
        own = (*shape[:axis], shares[axis], *shape[axis + 1 :])
        outputs = zip(bind(*values, shape=own, masks=masks), results, strict=True)
        return [x if mask[axis] else jax.lax.psum(x, names) for x, mask in outputs]

    padded = list(map(pad, range(len(masks)), operands, masks))
    outputs = _shard_map(on_device, mesh, [*map(spec, masks)], [*map(spec, results)], padded)
    return [
        jax.lax.slice_in_dim(x, 0, length, axis=sum(mask[:axis])) if mask[axis] else x
        for x, mask in zip(outputs, results, strict=True)
    ]


def _shard_map(
    function: Callable[..., Sequence[Array]],
    mesh: AbstractMesh,
    in_specs: list[PartitionSpec],
    out_specs: list[PartitionSpec],
    operands: Sequence[Array],
) -> list[Array]:
    """Empty operands are made anew inside, because the compiler of JAX 0.11 crashes on them."""
    full = [x.size > 0 for x in operands]

    def on_device(*values: Array) -> list[Array]:
        given = iter(values)
        return [
            *function(
                *(
                    next(given)
                    if x.size
                    else jnp.zeros(NamedSharding(mesh, spec).shard_shape(x.shape), x.dtype)
                    for x, spec in zip(operands, in_specs, strict=True)
                )
            )
        ]

    specs = tuple(compress(in_specs, full))
    run = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=out_specs, check_vma=False)
    return run(*compress(operands, full))
