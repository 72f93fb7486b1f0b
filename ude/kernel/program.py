"""The functions that a kernel needs of a model, in IR.

Every derivative here comes from tracing `jax.jvp` or `jax.vjp`, so users' rules are honoured.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.core.problem import Field
from ude.kernel.arrays import Arrays, Cells
from ude.kernel.graph import Graph, Node
from ude.kernel.layout import Layout, Place
from ude.kernel.lower import lower

Role = Literal["solve", "tangent", "cotangent"]


class Fold(NamedTuple):
    """Updates a summary at each save time, so that the states need not be stored."""

    update: Callable[[Array, Array, Array], Array]
    """`(time since the start, y, summary) -> summary`. It captures no value."""
    size: int


@dataclass(frozen=True)
class Variant:
    """What sets one kernel of a model apart from another, the method aside."""

    field: Field
    role: Role
    moving: tuple[bool, ...]
    """Whether the row, and then each parameter, has a tangent or wants a gradient."""
    layout: Layout
    """Of the parameters, and then of their tangents."""
    gradients: Layout
    fixed: bool = False
    has_stops: bool = False
    fold: Fold | None = None


class Slot(NamedTuple):
    """A running sum for a block of a gradient: `rows` is 1 for a scalar, `columns` for a vector."""

    buffer: str
    offset: int
    rows: int = 1
    down: int = 0
    columns: int = 1
    across: int = 0


@dataclass
class Function:
    outputs: list[Node]
    sums: list[Node] = field(default_factory=list)


class Program:
    """`rhs`, and `linear`, which gives `[f, df/dt, df/dy]` for a Rosenbrock method.

    For a tangent, the state is `[y, dy]`, and both give their value and then its tangent. For a
    cotangent, `rhs_vjp` and `linear_vjp` give that of `y`, and add to the other gradients.
    `fold` takes `[y, summary]` and gives the new summary.
    """

    def __init__(self, variant: Variant, rosenbrock: bool, limit: int | None = None) -> None:
        self.variant, self.graph = variant, Graph(limit)
        self.arrays = a = Arrays(self.graph, variant.field.dtype)
        model = variant.field
        size, row = model.size, model.inputs[2].shape[0]
        self.row_size = row * (2 if variant.role == "tangent" and variant.moving[0] else 1)
        self.state_size = size * (2 if variant.role == "tangent" else 1)
        y, rows = self._names("y", self.state_size), self._names("w.row", self.row_size)
        packed = [a.buffer(p.buffer, p.offset, p.shape) for p in variant.layout.places]
        n = len(variant.moving) - 1
        time = a.cells(self.graph.node("name", data="t"))
        self._point = [time, y[:size], rows[:row], *packed[:n]]
        self._tangents = [y[size:], *[rows[row:]] * variant.moving[0], *packed[n:]]
        self.functions: dict[str, Function] = {}
        self._add("rhs", False)
        if rosenbrock:
            self._add("linear", True)
        if fold := variant.fold:
            shapes = (jax.ShapeDtypeStruct(s, model.dtype) for s in ((), (size,), (fold.size,)))
            both = self._names("y", size + fold.size)
            (new,) = lower(
                a, jax.make_jaxpr(fold.update)(*shapes), [time, both[:size], both[size:]]
            )
            self.functions["fold"] = Function(self._scalars(new))

    def _names(self, array: str, length: int) -> Cells:
        nodes = [self.graph.node("name", data=f"{array}[{i}]") for i in range(length)]
        return self.arrays.from_nodes(nodes, (length,))

    def _add(self, name: str, linear: bool) -> None:
        model, role, moving = self.variant.field, self.variant.role, self.variant.moving
        # The unit vectors enter as IR constants, so that their zeros and ones fold away.
        inputs = self._point + [self.arrays.constant(np.eye(model.size + 1))] * linear

        def run(role: Role, *extra: Cells) -> list[Cells]:
            jaxpr = _trace(model, linear, role, moving if role != "solve" else ())
            return lower(self.arrays, jaxpr, [*inputs, *extra])

        values = run("tangent", *self._tangents) if role == "tangent" else run("solve")
        self.functions[name] = Function(self._scalars(np.concatenate(values)))
        if role == "cotangent":
            state, *others = run("cotangent", self._names("ct", len(values[0])))
            places = [Place("row", 0, self._point[2].shape)] * moving[0]
            pairs = zip([*places, *self.variant.gradients.places], others, strict=True)
            sums = [node for place, cells in pairs for node in self._sums(place, cells)]
            self.functions[f"{name}_vjp"] = Function(self._scalars(state), sums)

    def _scalars(self, cells: Cells) -> list[Node]:
        return [self.graph.real(self.arrays.scalar(cell)) for cell in cells]

    def _sums(self, place: Place, cells: Cells) -> list[Node]:
        """The nodes that add an array to its gradient."""
        a, graph = self.arrays, self.graph
        keep = functools.partial(graph.op, "keep")
        if terms := a.outer_terms(cells):
            n, m = cells.shape
            slot = Slot(place.buffer, place.offset, n, m, m, 1)
            pairs = zip(terms[::2], terms[1::2], strict=True)
            return [graph.node("outer_to", keep(u), keep(v), data=slot) for u, v in pairs]
        offsets = place.offset + np.arange(cells.size).reshape(cells.shape)
        axis = None if place.buffer == "row" else a.wide_axis(cells)
        if axis is None:
            pairs = zip(offsets.flat, cells.flat, strict=True)
            parts = [(Slot(place.buffer, int(at)), a.scalar(cell)) for at, cell in pairs]
        else:
            n = cells.shape[axis]
            lines = (np.moveaxis(x, axis, -1).reshape(-1, n) for x in (offsets, cells))
            parts = [
                (Slot(place.buffer, int(at[0]), n, int(at[1] - at[0])), a.vector(line))
                for at, line in zip(*lines, strict=True)
            ]
        return [
            graph.node(
                "add_to",
                *map(keep, value.args if value.op == "mul" else [value]),
                width=slot.rows,
                data=slot,
            )
            for slot, value in parts
            if not value.equals(0)
        ]


@functools.lru_cache(maxsize=64)
def _trace(model: Field, linear: bool, role: Role, moving: tuple[bool, ...]) -> Any:
    """The jaxpr of `(time, y, row, *params, unit vectors if linear, *tangents or cotangent)`."""
    if role == "solve" and not linear:
        return model.jaxpr
    size, specs = model.size, model.inputs
    count = len(specs)
    chosen = [False, True, *moving] if moving else [False] * count
    function = _linearised(model) if linear else lambda t, y, row, *params: model(t, y, row, params)
    fixed = specs + [jax.ShapeDtypeStruct((size + 1, size + 1), model.dtype)] * linear

    def traced(*values: Array) -> Sequence[Array]:
        point, extra = values[: len(fixed)], values[len(fixed) :]

        def of_chosen(*new: Array) -> Array:
            given = iter(new)
            mixed = [next(given) if c else x for x, c in zip(point, chosen, strict=False)]
            return function(*mixed, *point[count:])

        primals = tuple(compress(point, chosen))
        if role == "tangent":
            return jax.jvp(of_chosen, primals, extra)
        return jax.vjp(of_chosen, *primals)[1](*extra) if extra else [of_chosen()]

    result = jax.ShapeDtypeStruct((size * (size + 2 if linear else 1),), model.dtype)
    extra = {"solve": [], "tangent": compress(specs, chosen), "cotangent": [result]}[role]
    return jax.make_jaxpr(traced)(*fixed, *extra)


def _linearised(model: Field) -> Callable[..., Array]:
    def function(time: Array, y: Array, row: Array, *rest: Array) -> Array:
        *params, units = rest
        value, slope = jax.linearize(lambda time, y: model(time, y, row, params), time, y)
        in_time, *columns = (slope(unit[0], unit[1:]) for unit in units)
        return jnp.concatenate([value, in_time, jnp.stack(columns, axis=1).ravel()])

    return function
