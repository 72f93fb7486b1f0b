"""Whether the fused engine can run a model, and how much work one evaluation is."""

import functools
import itertools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ude.core.jaxprs import all_equations, function_of
from ude.core.problem import Field
from ude.kernel.arrays import LAZY, Arrays
from ude.kernel.fields import FieldArrays
from ude.kernel.graph import Graph, Node, Unsupported
from ude.kernel.layout import BufferLayout, padded
from ude.kernel.lower import lower
from ude.kernel.scalar_rules import SCALAR_RULES
from ude.kernel.schedule import GIVEN, cost, loop_width, needed
from ude.kernel.sparse import ScalarArrays

MOST_SCALAR_STATES = 2**12
MOST_GRID_STATES = 2**16
MOST_GRID_SCALARS = 500
"""With more operations outside its loops, a model is no field."""
MOST_NODES = 20_000
MOST_ELEMENTS = 60_000  # Writing the tables of all its derivatives takes half a minute.
_ARRANGING = (
    "slice",
    "squeeze",
    "stack",
    "concatenate",
    "broadcast_in_dim",
    "reshape",
    "gather",
    "scatter-add",
    "dot_general",
    "reduce_sum",
    "jit",
    "custom_jvp_call",
)
_STENCIL = 5  # The states that an operation on a grid is taken to depend on.


class ModelSurvey(NamedTuple):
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
    nodes: int = 0
    longest: int = 1
    """The longest vector in the model or in its derivative."""
    sides: int = 0
    """The rows and columns of all those matrices, padded to whole tiles."""
    scalars: int = 0
    """The nodes outside any loop."""
    elements: int = 0
    """The operations, if every loop were unrolled."""
    couplings: int = 0
    """Roughly, the sum over those of how many states each depends on."""
    weights: int = 0
    """In the wide matrices, each counted once."""


@functools.lru_cache(maxsize=256)
def survey(field: Field, kind: type[Arrays]) -> ModelSurvey:
    """Of the model as that kind of arrays lowers it."""
    on_grid, most_nodes = kind is FieldArrays, MOST_ELEMENTS if kind is ScalarArrays else MOST_NODES
    if field.size > (most := MOST_GRID_STATES if on_grid else MOST_SCALAR_STATES):
        return ModelSurvey(f"the state has {field.size} numbers, and the limit is {most}")
    forward, backward = Graph(most_nodes), Graph(4 * most_nodes)
    try:
        nodes = _lowered(kind(forward, field.dtype), field, field.jaxpr)
    except Unsupported as error:
        return ModelSurvey(str(error))
    computed = [node for node in nodes if node.op not in (*GIVEN, "gather", "pack")]
    scalars = sum(loop_width(node) == 1 for node in computed)
    unused = on_grid and scalars > MOST_GRID_SCALARS
    try:
        if not (unused or (_is_plain(field) and all(node.width == 1 for node in nodes))):
            _lowered(kind(backward, field.dtype), field, _pullback(field))
    except Unsupported as error:
        return ModelSurvey(f"in the model's derivative, {error}")
    except (NotImplementedError, ValueError, TypeError):
        pass  # JAX itself cannot differentiate this model, and will say so if it is asked to.
    matrices = [node for node in nodes if node.op == "matvec"]
    work, matrix_work = sum(map(cost, nodes)), sum(map(cost, matrices))
    widest = max([1, *map(loop_width, nodes), *(node.width for node in matrices)])
    vectors = (x for x in (*forward.nodes, *backward.nodes) if x.op not in LAZY)
    longest = max([1, *(x.width for x in vectors)])
    sides = sum(padded(x.width) for node in matrices for x in (node, *node.args))
    elements = matrix_work + sum(map(loop_width, computed))
    dense = any(node.op in ("sum", "matvec") for node in nodes)
    return ModelSurvey(
        None,
        work,
        matrix_work,
        widest,
        len(matrices),
        len(nodes),
        longest,
        sides,
        scalars,
        elements,
        elements * (field.size if dense else _STENCIL) if on_grid else _couplings(nodes),
        sum({node.data[0]: cost(node) for node in matrices}.values()),
    )


def _is_plain(field: Field) -> bool:
    """Whether its derivative is sure to be fusable too. A long model takes seconds to trace."""
    names = {eqn.primitive.name for eqn in all_equations(field.jaxpr)}
    return not field.rules and names <= {*SCALAR_RULES, *_ARRANGING}


def _couplings(nodes: list[Node]) -> int:
    reads: dict[Node, int] = {}  # The states, as the bits of an integer.
    states = (1 << i for i in itertools.count())
    for node in nodes:
        own = next(states) if node.op == "name" and node.data.startswith("x1[") else 0
        reads[node] = functools.reduce(operator.or_, (reads[x] for x in node.args), own)
    return sum(each.bit_count() for each in reads.values())


def _lowered(a: Arrays, field: Field, jaxpr: Any) -> list[Node]:
    """The nodes of a jaxpr's first result. It takes the field's inputs, and perhaps one more."""
    specs, inputs = field.inputs[3:], []
    places = BufferLayout.of([x.shape for x in specs], [False] * len(specs)).places
    for i, aval in enumerate(jaxpr.in_avals):
        if 3 <= i < 3 + len(places):
            inputs.append(a.buffer("shared", places[i - 3].offset, aval.shape))
        elif aval.shape == (field.size,) and i != 2:
            inputs.append(a.state(f"x{i}", field.size))
        else:
            inputs.append(a.names(f"x{i}", int(np.prod(aval.shape))).reshape(aval.shape))
    cells = lower(a, jaxpr, inputs)[0].ravel()
    whole = isinstance(a, FieldArrays) and len(cells) > 1
    return needed([a.pack(cells)] if whole else map(a.scalar, cells))


def _pullback(field: Field) -> Any:
    moving = [i for i, x in enumerate(field.inputs) if jnp.issubdtype(x.dtype, jnp.floating)]

    def pull(*values: Any) -> Any:
        function = function_of(moving, field.function, values[:-1])
        return jax.vjp(function, *(values[i] for i in moving))[1]([values[-1]])

    (result,) = field.jaxpr.out_avals
    return jax.make_jaxpr(pull)(*field.inputs, jax.ShapeDtypeStruct(result.shape, result.dtype))
