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
from jaxtyping import Array, PyTree

from ude.core import stiffness
from ude.kernel.arrays import Arrays, Cells, Spike
from ude.kernel.fields import FieldArrays
from ude.kernel.graph import Graph, Node
from ude.kernel.layout import BufferLayout, BufferSlice
from ude.kernel.lower import lower
from ude.kernel.sparse import LuPattern, ScalarArrays, coefficients, lu_pattern
from ude.kernel.target import Target
from ude.switching import instants
from ude.switching.hybrid import Hybrid, Modes, Point

Role = Literal["solve", "tangent", "cotangent"]


class Fold(NamedTuple):
    """Updates a summary at each save time, so that the states need not be stored."""

    update: Callable[[Array, Array, Array], Array]
    """`(time since the start, y, summary) -> summary`. It captures no value."""
    size: int


@dataclass(frozen=True)
class Variant:
    """What sets one kernel of a model apart from another, the method aside."""

    hybrid: Hybrid
    role: Role
    moving: tuple[bool, ...]
    """Whether the row, and then each parameter, has a tangent or wants a gradient."""
    layout: BufferLayout
    """Of the parameters, and then of their tangents."""
    gradients: BufferLayout
    fixed: bool = False
    has_stops: bool = False
    follows: bool = False
    slopes: bool = False
    steps_left: float = stiffness.STEPS_LEFT
    fold: Fold | None = None
    noisy: bool = False

    @property
    def has_tangent(self) -> bool:
        """In reverse mode it is the probe, which a fixed step has no use for."""
        return self.role == "tangent" or (self.role == "cotangent" and not self.fixed)


class Accumulator(NamedTuple):
    """A running sum for a block of a gradient: `rows` is 1 for a scalar, `columns` for a vector."""

    buffer: str
    offset: int
    rows: int = 1
    down: int = 0
    columns: int = 1
    across: int = 0
    by_lanes: bool = False
    """Whether a scalar is the sum over a grid, whose lanes are added up only at the end."""


@dataclass
class Function:
    outputs: list[Node]
    effects: list[Node] = field(default_factory=list)
    """They add to a gradient, or store a guard's values."""


class Program:
    """The functions, whose arrays `explicit.h`, `rosenbrock.h` and `switches.h` lay out.

    `rhs` gives the rates, and `linear` gives `[f, df/dt, df/dy]` for a Rosenbrock method. With a
    tangent, the state is `[y, dy]`, and both give their value and then its tangent. A function
    that ends in `_vjp` gives the cotangent of `y`, and adds to the other gradients. `fold` takes
    `[y, summary]` and gives the new summary. `margins`, `act` and `carry` are the hybrid system's.
    `consistent` gives the state that meets the constraints.

    For a sparse target, `linear` gives only the entries that are not zero, and has no derivatives.
    `slope` is its product with the change of time and state in `memo`, and gives only its tangent.
    """

    def __init__(self, variant: Variant, rosenbrock: bool, target: Target) -> None:
        self.variant, self.hybrid, self.graph = (
            variant,
            variant.hybrid,
            Graph(fuses=not target.tabulated),
        )
        model = self.hybrid.field
        self.arrays = a = target.arrays(self.graph, model.dtype)
        size, row = model.size, model.inputs[2].shape[0]
        self.row_size = row * (2 if variant.has_tangent and variant.moving[0] else 1)
        y, rows = a.state("y", size), a.names("w.row", self.row_size)
        packed = [a.buffer(p.buffer, p.offset, p.shape) for p in variant.layout.places]
        n = len(variant.moving) - 1
        time = a.cells(self.graph.node("name", data="t"))
        self._point = Point._make([time, y, rows[:row], tuple(packed[:n])])
        pairs = zip(compress(packed, variant.moving[1:]), packed[n:], strict=False)
        # The probe of a wide matrix comes as the two factors of an outer product.
        tangents = [t if t.shape == x.shape else a.outer(*np.split(t, [len(x)])) for x, t in pairs]
        self._tangents = [*[rows[row:]] * variant.moving[0], *tangents]
        self.guards = GuardLayout(a, *_guard_parts(variant, target))
        self._modes = self._read_modes()
        self.functions: dict[str, Function] = {}
        self._add("rhs", _rates, ())
        self.pattern: LuPattern | None = None
        if target.sparse:
            self._add_sparse()
        elif rosenbrock:
            # The unit vectors enter as IR constants, so that their zeros and ones fold away.
            units = a.constant(np.eye(size + 1))
            self._add("linear", _linearised, units)
            if variant.role == "cotangent":
                value = self._run(_linearised, "solve", self._modes, units)
                self.functions["linear_value"] = Function(self._scalars(value))
        if model.mass and (variant.has_stops or self.hybrid.count):
            self._add("consistent", _consistent, ())
        if self.hybrid.count:
            self._add_switches()
        if self.hybrid.moves and variant.role != "solve":
            self._add_carry()
        if fold := variant.fold:
            shapes = (jax.ShapeDtypeStruct(s, model.dtype) for s in ((), (size,), (fold.size,)))
            both = a.names("y", size + fold.size)
            (new,) = lower(
                a, jax.make_jaxpr(fold.update)(*shapes), [time, both[:size], both[size:]]
            )
            self.functions["fold"] = Function(self._scalars(new))

    def _run(
        self, function: Callable, role: Role, modes: Modes, extra: PyTree, *linear: Cells
    ) -> PyTree:
        """Lowers `function(hybrid, point, modes, extra, moving)`, or one of its derivatives."""
        leaves, tree = jax.tree.flatten(extra)
        shapes = tuple(x.shape for x in leaves)
        given = jax.tree.leaves((self._point, modes))
        moving = self.variant.moving if role != "solve" or function is _act else ()
        jaxpr, results = _trace(function, self.hybrid, role, moving, tree, shapes)
        return results.unflatten(lower(self.arrays, jaxpr, [*given, *leaves, *linear]))

    def _read_modes(self) -> Modes:
        read, none = self.guards.read, self.arrays.constant(np.zeros(0))
        if not self.hybrid.slots:
            return Modes._make([read("w.held"), none, none, none])
        leaders = self.arrays.names("(w.held + 3 * GUARDS)", self.hybrid.slots)
        return Modes._make([*(read(f"w.held + {i} * GUARDS") for i in range(3)), leaders])

    def _add(self, name: str, function: Callable, extra: PyTree) -> None:
        run, size = functools.partial(self._run, function), self.hybrid.field.size
        if self.variant.has_tangent:
            dy = self.arrays.state("(y + DC)", size)
            values = run("tangent", self._modes, extra, dy, *self._tangents)
        else:
            values = [run("solve", self._modes, extra)]
        self.functions[name] = self._giving(values)
        if self.variant.role == "cotangent":
            ct = self.arrays.state("ct", len(values[0]))
            state, *others = run("cotangent", self._modes, extra, ct)
            self.functions[f"{name}_vjp"] = self._giving([state], self._gradients(others))

    def _add_sparse(self) -> None:
        direction = self.arrays.names("memo", 1 + self.hybrid.field.size)
        rates = self._scalars(self._run(_rates, "solve", self._modes, ()))
        slopes = self._scalars(self._run(_slope, "solve", self._modes, direction))
        rows = coefficients(self.graph, slopes, self._scalars(direction))
        in_time = [row.pop(0, self.graph.const(0)) for row in rows]
        entries = [node for row in rows for node in row.values()]
        self.functions["linear"] = Function([*rates, *in_time, *entries])
        self.pattern = lu_pattern([[j - 1 for j in row] for row in rows])
        if self.variant.role != "solve":
            self._add("slope", _slope, direction)
            del self.functions["slope"].outputs[: len(rows)]

    def _giving(self, parts: Sequence[Cells], effects: Sequence[Node] = ()) -> Function:
        if not isinstance(a := self.arrays, FieldArrays):
            return Function(self._scalars(np.concatenate(parts)), [*effects])
        stores = [a.gather(part, f"(out + {i} * DC)") for i, part in enumerate(parts)]
        return Function([], [*stores, *effects])

    def _add_switches(self) -> None:
        a, guards, size = self.arrays, self.guards, self.hybrid.field.size
        margins = self._run(_margins, "solve", self._modes, ())
        self.functions["margins"] = Function([], guards.write("out", margins))

        given = a.names("y", 2 * size + 3 + len(self._point.row))[size:]
        setting = instants.InstantSetting._make(
            [*map(np.asarray, given[:3]), *np.split(given[3:], [size])]
        )
        start = size + len(given)
        watch = instants.Watch._make(guards.read(f"y + {start} + {i} * GUARDS") for i in range(3))
        done = self._run(_act, "solve", self._modes, (watch, setting))
        scalars = np.hstack([done.y, done.outcome, *done.facts])
        arrays = [*done.watch, *(x for x in done.modes[:3] if len(x))]
        writes = [
            node
            for i, cells in enumerate(arrays)
            for node in guards.write(f"out + {len(scalars)} + {i} * GUARDS", cells)
        ]
        leaders = f"out + {len(scalars)} + {len(arrays)} * GUARDS"
        writes += [
            self.graph.node("put", node, data=f"({leaders} + {i})")
            for i, node in enumerate(self._scalars(done.modes.leader))
        ]
        self.functions["act"] = Function(self._scalars(scalars), writes)

    def _add_carry(self) -> None:
        """Its `y` is `[y, facts, dy, d delay]`."""
        a, size = self.arrays, self.hybrid.field.size
        given = a.names("y", 4 * size + 4)[size:]
        rates, single, linear = np.split(given, [2 * size, 2 * size + 3])
        facts = instants.Facts._make([*np.split(rates, 2), *map(np.asarray, single)])
        run = functools.partial(self._run, _carry)
        if self.variant.has_tangent:
            slopes = run("tangent", self._modes, facts, linear, *self._tangents)[1]
            self.functions["carry"] = Function(self._scalars(slopes))
        if self.variant.role == "cotangent":
            state, *others = run("cotangent", self._modes, facts, a.names("ct", 2 * size + 2))
            self.functions["carry_vjp"] = Function(self._scalars(state), self._gradients(others))

    def _scalars(self, cells: Cells) -> list[Node]:
        return [self.graph.real(self.arrays.scalar(cell)) for cell in cells]

    def _gradients(self, cotangents: Sequence[Cells]) -> list[Node]:
        places = [BufferSlice("row", 0, self._point.row.shape)] * self.variant.moving[0]
        pairs = zip([*places, *self.variant.gradients.places], cotangents, strict=True)
        return [node for place, cells in pairs for node in self._sums(place, cells)]

    def _sums(self, place: BufferSlice, cells: Cells) -> list[Node]:
        """The nodes that add an array to its gradient."""
        a, graph = self.arrays, self.graph
        keep = functools.partial(graph.op, "keep")
        rest, spikes = (cells, []) if place.buffer == "row" else a.spikes_of(cells)
        if spikes:
            return [*self._sums(place, rest), *(self._added(place, spike) for spike in spikes)]
        if terms := a.outer_terms(cells):
            n, m = cells.shape
            slot = Accumulator(place.buffer, place.offset, n, m, m, 1)
            pairs = zip(terms[::2], terms[1::2], strict=True)
            return [graph.node("outer_to", keep(u), keep(v), data=slot) for u, v in pairs]
        offsets = place.offset + np.arange(cells.size).reshape(cells.shape)
        axis = None if place.buffer == "row" else a.wide_axis(cells)
        if axis is None:
            pairs = zip(offsets.flat, cells.flat, strict=True)
            parts = [(Accumulator(place.buffer, int(at)), a.scalar(cell)) for at, cell in pairs]
        else:
            n = cells.shape[axis]
            lines = (np.moveaxis(x, axis, -1).reshape(-1, n) for x in (offsets, cells))
            parts = [
                (Accumulator(place.buffer, int(at[0]), n, int(at[1] - at[0])), a.vector(line))
                for at, line in zip(*lines, strict=True)
            ]
        nodes = []
        for slot, value in (part for part in parts if not part[1].equals(0)):
            fuses = value.op == "mul" and value not in graph.operands
            factors, width = value.args if fuses else [value], slot.rows
            if value.op == "sum" and place.buffer != "row" and isinstance(a, FieldArrays):
                factors, width, slot = value.args, value.args[0].width, slot._replace(by_lanes=True)
            nodes.append(graph.node("add_to", *map(keep, factors), width=width, data=slot))
        return nodes

    def _added(self, place: BufferSlice, spike: Spike) -> Node:
        (index, value, places), graph = spike, self.graph
        if places[0] >= 0 and np.array_equal(places, places[0] + np.arange(len(places))):
            where = (place.buffer, place.offset + int(places[0]), len(places))
        else:
            table = tuple(float(at).hex() for at in places)
            index = self.arrays.look_up(table, 0, len(places), index)
            value = graph.op("select", graph.op("ge", index, 0), value, 0)
            where = (place.buffer, place.offset, place.end - place.offset)
        return graph.node("add_at", index, graph.real(value), data=where)


def guards_in_thread(variant: Variant, target: Target) -> int:
    """The length of an array over the guards, in one thread."""
    vectors, scalars = _guard_parts(variant, target)
    return len(scalars) + sum(target.entries(len(part)) for part in vectors)


def _guard_parts(variant: Variant, target: Target) -> tuple[list[np.ndarray], np.ndarray]:
    if target.arrays is ScalarArrays:
        return [], np.arange(variant.hybrid.count)
    return _parts_of_margins(variant.hybrid.plain, variant.layout.places[: len(variant.moving) - 1])


@functools.lru_cache(maxsize=64)
def _parts_of_margins(
    hybrid: Hybrid, places: tuple[BufferSlice, ...]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Which guards the IR computes as whole vectors, and which one by one."""
    if not hybrid.count:
        return [], np.zeros(0, int)
    a, spec = Arrays(Graph(), hybrid.dtype), hybrid.point_spec
    point = [a.names(f"x{i}", x.size).reshape(x.shape) for i, x in enumerate(spec[:3])]
    point += [a.buffer(p.buffer, p.offset, p.shape) for p in places]
    return a.parts(lower(a, hybrid.held_jaxpr, [*point, a.names("mode", hybrid.count)])[1])


@functools.lru_cache(maxsize=256)
def _trace(
    function: Callable,
    hybrid: Hybrid,
    role: Role,
    moving: tuple[bool, ...],
    extra: Any,
    shapes: tuple[tuple[int, ...], ...],
) -> tuple[Any, Any]:
    """The jaxpr of `(point, modes, extra, *tangents or cotangent)`, and its results' structure."""
    dtype, point = hybrid.dtype, hybrid.point_spec
    if role == "tangent" or function in (_linearised, _slope):
        hybrid = hybrid.forward
    specs = (point, hybrid.modes_spec(), extra.unflatten(_arrays(shapes, dtype)))

    def traced(at: Point, modes: Modes, extra: PyTree, *linear: Array) -> Any:
        if role == "solve":
            return function(hybrid, at, modes, extra, moving)
        others = (at.row, *at.params)

        def of_moving(y: Array, *new: Array) -> Array:
            given = iter(new)
            row, *params = (next(given) if m else x for x, m in zip(others, moving, strict=True))
            return function(hybrid, Point(at.time, y, row, (*params,)), modes, extra, moving)

        primals = (state(at.y), *compress(others, moving))
        if role == "tangent":
            return jax.jvp(of_moving, primals, linear)
        return jax.vjp(of_moving, *primals)[1](*linear)

    def state(y: Array) -> Array:
        return jnp.append(y, jnp.zeros((), dtype)) if function is _carry else y

    size, linear = hybrid.field.size, []
    if role == "tangent":
        linear = [jax.eval_shape(state, point.y), *compress((point.row, *point.params), moving)]
    if role == "cotangent":
        count = {_linearised: size * (size + 2), _carry: 2 * size + 2}.get(function, size)
        linear = _arrays([(count,)], dtype)
    jaxpr, results = jax.make_jaxpr(traced, return_shape=True)(*specs, *linear)
    return jaxpr, jax.tree.structure(results)


def _arrays(shapes: Sequence[tuple[int, ...]], dtype: np.dtype) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def _rates(hybrid: Hybrid, at: Point, modes: Modes, *_: Any) -> Array:
    return hybrid.flow(at, modes)[0]


def _consistent(hybrid: Hybrid, at: Point, modes: Modes, *_: Any) -> Array:
    return hybrid.consistent(at, modes.mode)


def _linearised(hybrid: Hybrid, at: Point, modes: Modes, units: Array, _: Any) -> Array:
    def rates(time: Array, y: Array) -> Array:
        return _rates(hybrid, at._replace(time=time, y=y), modes)

    value, slope = jax.linearize(rates, at.time, at.y)
    in_time, *columns = (slope(unit[0], unit[1:]) for unit in units)
    return jnp.concatenate([value, in_time, jnp.stack(columns, axis=1).ravel()])


def _slope(hybrid: Hybrid, at: Point, modes: Modes, direction: Array, _: Any) -> Array:
    def rates(time: Array, y: Array) -> Array:
        return _rates(hybrid, at._replace(time=time, y=y), modes)

    return jax.jvp(rates, (at.time, at.y), (direction[0], direction[1:]))[1]


def _margins(hybrid: Hybrid, at: Point, modes: Modes, *_: Any) -> Array:
    return hybrid.margins(at, modes)


def _act(hybrid: Hybrid, at: Point, modes: Modes, extra: tuple, moving: tuple) -> instants.Act:
    watch, setting = extra
    return instants.act(hybrid, at, modes, watch, setting, moving[1:])


def _carry(hybrid: Hybrid, at: Point, modes: Modes, facts: instants.Facts, _: Any) -> Array:
    """The state ends in the delay."""
    return jnp.hstack(instants.carry(hybrid, at._replace(y=at.y[:-1]), at.y[-1], modes.mode, facts))


class GuardLayout:
    """Every such array has `GUARDS` entries in each thread: the scalars, then the vectors."""

    def __init__(self, arrays: Arrays, vectors: list[np.ndarray], scalars: np.ndarray) -> None:
        """Both hold the indices of guards."""
        self.arrays, self.vectors, self.scalars = arrays, vectors, scalars
        self.count = len(scalars) + sum(map(len, vectors))

    def _offset(self, vectors: int) -> str:
        widths = (f"PER({len(part)})" for part in self.vectors[:vectors])
        return " + ".join([str(len(self.scalars)), *widths])

    @property
    def size(self) -> str:
        """As a C expression."""
        return self._offset(len(self.vectors))

    def read(self, pointer: str) -> Cells:
        a, cells = self.arrays, np.zeros(self.count, np.int64)
        cells[self.scalars] = a.names(f"({pointer})", len(self.scalars))
        for i, part in enumerate(self.vectors):
            node = a.graph.node("name", width=len(part), data=f"({pointer} + {self._offset(i)})")
            cells[part] = a.cells(node, len(part))
        return cells

    def write(self, pointer: str, cells: Cells) -> list[Node]:
        a = self.arrays
        values = [(a.scalar(cell), 1, i) for i, cell in enumerate(cells[self.scalars])]
        values += [
            (a.vector(cells[p]), len(p), self._offset(i)) for i, p in enumerate(self.vectors)
        ]
        return [
            a.graph.node("put", a.graph.real(value), width=width, data=f"({pointer} + {offset})")
            for value, width, offset in values
        ]
