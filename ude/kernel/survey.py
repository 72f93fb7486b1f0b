"""Whether the fused engine can run a model, and how much work one evaluation is."""

import functools
from typing import NamedTuple

import jax.numpy as jnp

from ude.core.problem import Field
from ude.kernel.graph import Unsupported
from ude.kernel.layout import Layout
from ude.kernel.program import Program, Variant
from ude.kernel.schedule import cost, loop_width, needed

MOST_STATES = 256
MOST_STIFF_STATES = 64
MOST_NODES = 20_000


class Survey(NamedTuple):
    obstacle: str | None = None
    """Why the model cannot be fused, if it cannot."""
    work: int = 0
    """Roughly, the instructions in one evaluation."""
    matrix_work: int = 0
    """The part of them in products with wide matrices."""
    widest: int = 1
    """The longest loop."""
    products: int = 0
    """How many products with wide matrices there are."""


@functools.lru_cache(maxsize=256)
def survey(field: Field) -> Survey:
    if field.size > MOST_STATES:
        return Survey(f"the state has {field.size} numbers, and the limit is {MOST_STATES}")
    specs = field.inputs[3:]
    layout = Layout.of([x.shape for x in specs], [False] * len(specs))
    moving = tuple(bool(jnp.issubdtype(x.dtype, jnp.floating)) for x in field.inputs[2:])
    wanted = [x.shape for x, m in zip(specs, moving[1:], strict=True) if m]
    gradients = Layout.of(wanted, [False] * len(wanted))
    try:
        program = Program(Variant(field, "solve", moving, layout, gradients), False, MOST_NODES)
    except Unsupported as error:
        return Survey(str(error))
    try:
        Program(Variant(field, "cotangent", moving, layout, gradients), False, 4 * MOST_NODES)
    except Unsupported as error:
        return Survey(f"in the model's derivative, {error}")
    except (NotImplementedError, ValueError, TypeError):
        pass  # JAX itself cannot differentiate this model, and will say so if it is asked to.
    nodes = needed(program.functions["rhs"].outputs)
    matrices = [node for node in nodes if node.op == "matvec"]
    work, matrix_work = sum(map(cost, nodes)), sum(map(cost, matrices))
    return Survey(None, work, matrix_work, max(map(loop_width, nodes)), len(matrices))
