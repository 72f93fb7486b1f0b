"""Which devices a solve runs on.

JAX fixes a program's devices before it lowers it, from the placement of its arguments and from the
sharding constraints inside. So a large batch that nobody has placed *recruits* the local devices
with one constraint, and lowering then splits every solve over whatever devices the program has.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax.core
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from ude.solving.batching import Mask

NO_MESH = AbstractMesh((), ())
_AXIS = "trajectories"
# With fewer trajectories for each device, SIMD lanes or a GPU's cores would stand idle.
_FEWEST = {"cpu": 8, "gpu": 1024}


def free_devices(operands: PyTree) -> tuple[Any, ...]:
    """The local devices, if there are several and the caller has not chosen a place."""
    if jax.local_device_count() == 1 or jax.config.jax_default_device is not None:  # pyright: ignore[reportAttributeAccessIssue]
        return ()
    arrays = [x for x in jax.tree.leaves(operands) if isinstance(x, jax.Array)]
    committed = any(not isinstance(x, jax.core.Tracer) and x.committed for x in arrays)
    return () if committed or _mesh_of(list(map(jax.typeof, arrays))) else (*jax.local_devices(),)


def recruit(devices: tuple[Any, ...], trajectories: int, operands: list[Array], small: int) -> None:
    """Bring `devices` into the program if that pays, by a constraint on `operands[small]`."""
    if not devices or trajectories < len(devices) * _FEWEST.get(devices[0].platform, 1024):
        return
    if _mesh_of(list(map(jax.typeof, operands))) is None:
        operands[small] = _use_all_devices_unless_jax_default_device_is_set(
            devices, operands[small]
        )


def _use_all_devices_unless_jax_default_device_is_set(devices: tuple[Any, ...], x: Array) -> Array:
    # A tracer does not show that its array is committed to one device. JAX's error for that case
    # quotes the name of this function, which is our only way to give the fix.
    everywhere = NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec())
    return jax.lax.with_sharding_constraint(x, everywhere)


def align(values: PyTree, axes: PyTree) -> PyTree:
    """Shard all the mapped leading axes alike, which `vmap` asks on an explicit mesh."""
    leaves, tree = jax.tree.flatten(values)
    pairs = list(zip(leaves, tree.flatten_up_to(axes), strict=True))
    shardings = (jax.typeof(x).sharding for x, axis in pairs if axis is not None)
    if (lead := next((s for s in shardings if any(s.spec[:1])), None)) is None:
        return values
    lead = NamedSharding(lead.mesh, PartitionSpec(lead.spec[0]))
    return tree.unflatten(x if a is None else jax.sharding.reshard(x, lead) for x, a in pairs)


def _mesh_of(avals: Sequence[Any]) -> AbstractMesh | None:
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals))
    return next((mesh for mesh in meshes if not mesh.empty), None)


def mesh_at_lowering(context: Any) -> AbstractMesh | None:
    """The devices to split over. None for one device, or inside the caller's own `shard_map`."""
    count = getattr(context.module_context.axis_context, "num_devices", 1)
    if count == 1:
        return None
    mesh = _mesh_of(context.avals_in)
    sizes, names = (mesh.axis_sizes, mesh.axis_names) if mesh else ((count,), (_AXIS,))
    return AbstractMesh(sizes, names, axis_types=(AxisType.Auto,) * len(sizes))


def unplaced() -> AbstractContextManager[None]:
    """Keeps the caller's mesh out of a trace, but for that of a `shard_map`, which must stay."""
    mesh = jax.sharding.get_abstract_mesh()
    keep = mesh.empty or mesh.manual_axes
    return nullcontext() if keep else jax.sharding.use_abstract_mesh(NO_MESH)


def vary_together(operands: Sequence[Array]) -> list[Array]:
    """Inside a `shard_map`, mark every operand as differing between devices if any does.

    JAX then sums the gradient of a shared one over the devices.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(operands)
    own = [jax.typeof(x).manual_axis_type.varying for x in operands]
    every = frozenset().union(*own)
    return [
        jax.lax.pcast(x, tuple(every - axes), to="varying") if axes != every else x
        for x, axes in zip(operands, own, strict=True)
    ]


def result_type(
    operands: Sequence[Any], masks: Sequence[Mask], mask: Mask, shape: tuple[int, ...], dtype: Any
) -> Any:
    """The type of a primitive's result, whose batch axes are placed as those of its operands."""
    mesh = next((x.sharding.mesh for x in operands if not x.sharding.mesh.empty), None)
    if mesh is None:
        return jax.core.ShapedArray(shape, dtype)

    def placement(axis: int) -> Any:
        pairs = zip(operands, masks, strict=True)
        return next(
            filter(None, (x.sharding.spec[sum(m[:axis])] for x, m in pairs if m[axis])), None
        )

    spec = PartitionSpec(*(placement(axis) for axis, has in enumerate(mask) if has))
    varying = operands[0].manual_axis_type
    return jax.core.ShapedArray(
        shape, dtype, sharding=NamedSharding(mesh, spec), manual_axis_type=varying
    )
