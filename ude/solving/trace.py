"""Trace the user's model, once per call, into a `Field`."""

import dataclasses
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ude.core.delays import has_delay
from ude.core.errors import InputError, UdeWarning
from ude.core.indices import strays
from ude.core.jaxprs import user_line
from ude.core.problem import Field
from ude.solving import hoisting
from ude.solving.closure_conversion import lift
from ude.solving.devices import unplaced
from ude.solving.schedule import read_row, row_size
from ude.solving.state import StateLayout

Model = Callable[[Any, Any, Any], Any]


@dataclasses.dataclass(eq=False)
class Tracing:
    """Traces the functions of one solve, and lists the parameters of each after those before."""

    layout: StateLayout
    args: PyTree
    t0: Any
    inputs: PyTree | None
    """A `Signal` for each input."""
    has_breaks: bool
    ensemble: bool
    recalls: bool = False
    """Whether the caller sees to delays in the rates."""
    params: list[Any] = dataclasses.field(default_factory=list, init=False)
    axes: list[int | None] = dataclasses.field(default_factory=list, init=False)
    """The axis of each parameter that runs over the trajectories."""

    def __call__(self, function: Model, flatten: Callable[[PyTree], Array] | None = None) -> Field:
        """`flatten` checks a result that is not the rates, and makes it one array."""
        field, params, axes = _trace(function, self, flatten)
        if (flatten or not self.recalls) and has_delay(field.jaxpr):
            raise InputError(
                "A delay can be taken only in the rates of a model that is solved or fitted. For "
                "an event, give the delayed value a state of its own, by a constraint."
            )
        first = len(self.params)
        self.params += params
        self.axes += axes
        return dataclasses.replace(field, first=first) if first else field


def _trace(
    model: Model, of: Tracing, flatten: Callable[[PyTree], Array] | None
) -> tuple[Field, list[Any], list[int | None]]:
    layout, args, t0, inputs = of.layout, of.args, of.t0, of.inputs
    has_breaks, ensemble = of.has_breaks, of.ensemble
    if not callable(model):
        raise InputError(f"The model must be callable as model(t, y, args), not {type(model)}.")
    kinds, input_tree = jax.tree.flatten(inputs)
    arrays, others = eqx.partition(args, eqx.is_array)
    leaves, arg_tree = jax.tree.flatten(arrays)

    def cast(leaf: Any) -> Any:
        is_float = eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.asarray(leaf, layout.dtype) if is_float and leaf.dtype != layout.dtype else leaf

    def flat_model(elapsed: Array, y: Array, row: Array, t0: Array, *leaves: Array) -> Array:
        t, values = read_row(row, t0, elapsed, kinds, has_breaks)
        third = eqx.combine(jax.tree.unflatten(arg_tree, map(cast, leaves)), others)
        if inputs is not None:
            third = (third, jax.tree.unflatten(input_tree, values))
        rates = jax.tree.map(cast, model)(t, layout.unflatten(y), third)
        if flatten is not None:
            return flatten(rates)
        return layout.flatten(layout.match(rates, "The model's result"))

    shapes = [(), (layout.size,), (row_size(kinds, has_breaks),), ()]
    specs = [jax.ShapeDtypeStruct(shape, layout.dtype) for shape in shapes]
    specs += [jax.ShapeDtypeStruct(x.shape[ensemble:], jax.typeof(x).dtype) for x in leaves]
    # TensorFloat-32 noise in a right-hand side multiplies the number of steps.
    with jax.default_matmul_precision("highest"), unplaced():
        closed = jax.make_jaxpr(flat_model)(*specs)
    field, captured, kept = lift(closed, 3, _identity((model, others)))
    given = [(t0, 0 if np.ndim(t0) else None), *((x, 0 if ensemble else None) for x in leaves)]
    params = [given[i] for i in kept] + [(value, None) for value in captured]
    found = *hoisting.computed_tables(field.jaxpr), *hoisting.fixed_draws(field.jaxpr)
    if tables := list(dict.fromkeys(found)):
        params += [hoisting.value_of(field.jaxpr, var, params) for var in tables]
        field, _, kept = lift(hoisting.hoisted(field.jaxpr, tables), 3, _identity((model, others)))
        params = [params[i] for i in kept]
    if message := _stray_index(field):
        warnings.warn(message, UdeWarning, stacklevel=1)
    return field, [value for value, _ in params], [axis for _, axis in params]


@functools.lru_cache(maxsize=32)
def _stray_index(field: Field) -> str | None:
    if stray := next(strays(field.jaxpr.jaxpr), None):
        return (
            f"{user_line(stray.eqn) or 'In the model'}: the index {stray.place} lies outside an "
            f"axis of length {stray.size}. JAX reads the nearest entry there, and drops a write. "
            "Indices count from 0."
        )
    return None


def _identity(tree: PyTree) -> Hashable:
    """All of a pytree but its arrays. Functions are held weakly, with whatever they close over."""
    leaves, structure = jax.tree.flatten(eqx.filter(tree, eqx.is_array, inverse=True))
    parts = (*(weakref.ref(x) if inspect.isfunction(x) else x for x in leaves), structure)
    try:
        hash(parts)
    except TypeError:
        return object()
    return parts
