"""The two things that JAX's own functions read from a float's bits: sign and leading digits."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from ude.kernel.arrays import Arrays, Cells
from ude.kernel.graph import Node, Unsupported


class Bits(NamedTuple):
    """Floats that a jaxpr has reinterpreted as integers."""

    floats: Cells


def apply(a: Arrays, eqn: Any, x: Bits | Cells, other: Bits | Cells | None = None, *_: Any) -> Any:
    name, graph = eqn.primitive.name, a.graph
    source, result = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    if name == "bitcast_convert_type" and source.itemsize == result.itemsize:
        if isinstance(x, Bits) and jnp.issubdtype(result, jnp.floating):
            return x.floats
        if not isinstance(x, Bits) and source == a.dtype and result.kind == "i":
            return Bits(x)
    known = None if other is None or isinstance(other, Bits) else a.values(other)
    if isinstance(x, Bits) and known is not None:
        if name == "and" and (known.astype(a.dtype) == known).all() and (abs(known) < 2**53).all():
            return Bits(a.op("mask_bits", x.floats, a.constant(known)))
        if name == "shift_right_arithmetic" and (known == 8 * source.itemsize - 1).all():

            def sign_bit(x: Node) -> Node:
                negative = graph.op("lt", graph.op("add", x, graph.op("div", 1, x)), 0)
                return graph.op("select", negative, -1, 0)

            return a.map(sign_bit, x.floats)
    raise Unsupported("the model works on the bits of a number")
