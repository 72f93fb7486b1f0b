"""Give each device a share of a primitive's batch, by `shard_map`.

Each device runs its own loop to its own end, and no collective is inside it. Left to XLA's
partitioner, every step of every device would wait on a collective for the loop's condition.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array

from ude.core.solution import Status
from ude.solving.batching import Mask


def split(
    bind: Callable[..., Sequence[Array]],
    mesh: AbstractMesh,
    status: int | None,
    results: Sequence[Mask],
    *operands: Array,
    shape: tuple[int, ...],
    masks: tuple[Mask, ...],
) -> list[Array]:
    """Split one axis of the batch. A result that lacks that axis is summed over the devices.

    `status` is the index of the operand that holds the statuses, for a derivative.
    """
    names, shares = mesh.axis_names, [-(-length // mesh.size) for length in shape]
    whole = PartitionSpec()
    if not shape or 0 in shape:
        alike = lambda *values: bind(*values, shape=shape, masks=masks)  # noqa: E731
        return jax.shard_map(alike, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)(
            *operands
        )
    axis = min(range(len(shape)), key=lambda a: (shares[a] / shape[a], -shape[a]))
    length, missing = shape[axis], shares[axis] * mesh.size - shape[axis]

    def spec(mask: Mask) -> PartitionSpec:
        return PartitionSpec(*[None] * sum(mask[:axis]), names) if mask[axis] else whole

    def pad(index: int, x: Array, mask: Mask) -> Array:
        if not missing or not mask[axis]:
            return x
        at = sum(mask[:axis])
        copies = jnp.repeat(jax.lax.slice_in_dim(x, length - 1, length, axis=at), missing, at)
        # Copies that count as failed add nothing to a sum.
        failed = jnp.full_like(copies, Status.NOT_FINITE.value)
        return jnp.concatenate([x, failed if index == status else copies], at)

    def on_device(*values: Array) -> list[Array]:
        own = (*shape[:axis], shares[axis], *shape[axis + 1 :])
        outputs = zip(bind(*values, shape=own, masks=masks), results, strict=True)
        return [x if mask[axis] else jax.lax.psum(x, names) for x, mask in outputs]

    in_specs, out_specs = tuple(map(spec, masks)), list(map(spec, results))
    run = jax.shard_map(
        on_device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    outputs = run(*map(pad, range(len(masks)), operands, masks))
    return [
        jax.lax.slice_in_dim(x, 0, length, axis=sum(mask[:axis])) if mask[axis] else x
        for x, mask in zip(outputs, results, strict=True)
    ]
