"""A model with its initial values, observables, breaks and events, on one flat state vector."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ude.core.errors import InputError
from ude.core.forcing import Event
from ude.models.parameters import is_parameter


@dataclasses.dataclass(frozen=True)
class StatePlan:
    """How a model's state lines up with the data. It holds only what JSON can store."""

    states: tuple[str, ...]
    columns: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    """The shape of each entry of y0."""
    stacked: bool
    """Whether y0's entries form one vector, in place of a pytree."""
    direct: tuple[int | None, ...]
    """For each column, the state that it observes as it is, if any."""
    from_data: tuple[int | None, ...]
    """For each state, the column whose first observation starts it, if any."""
    listed: bool = False
    """Whether y0 lists one row for each trajectory."""
    mass: tuple[tuple[float, ...], ...] = ()
    delayed: bool = False
    """Whether the rates read the past, so that a solve cannot start anew from a state."""


class BoundMethod(eqx.Module):
    """A method of the model, to be called on the model as it stands during the fit."""

    function: Callable[..., Any]


def is_entry(node: Any) -> bool:
    return is_parameter(node) or callable(node)


class System(eqx.Module):
    model: Any
    y0: tuple[Any, ...]
    observer: Any
    breaker: Any
    triggers: Any
    plan: StatePlan = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(
        self, model: Any, y0: PyTree, observe: Any, breaks: Any, plan: StatePlan, events: Any = None
    ) -> None:
        def bind(function: Any) -> Any:
            own = getattr(function, "__self__", None) is model
            return BoundMethod(function.__func__) if own else function

        entries, self.structure = jax.tree.flatten(y0, is_leaf=is_entry)
        self.y0 = tuple(
            bind(e) if is_entry(e) or isinstance(e, str) else np.asarray(e, np.float64)
            for e in entries
        )
        self.model, self.observer, self.plan = model, bind(observe), plan
        fixed = breaks is not None and not callable(breaks)
        self.breaker = np.asarray(breaks, np.float64) if fixed else bind(breaks)
        self.triggers = jax.tree.map(bind, events, is_leaf=callable)

    def unravel(self, y: Float[Array, " n"]) -> PyTree:
        if self.plan.stacked:
            return y
        edges = np.cumsum([0, *map(math.prod, self.plan.shapes)])
        parts = [
            y[a:b].reshape(s) for a, b, s in zip(edges, edges[1:], self.plan.shapes, strict=False)
        ]
        return jax.tree.unflatten(self.structure, parts)

    def rate(self, t: Array, y: Float[Array, " n"], args: PyTree) -> Float[Array, " n"]:
        state = self.unravel(y)
        rate = self.model(t, state, args)
        if self.plan.stacked and isinstance(rate, list | tuple):
            rate = ravel(rate)
        found, wanted = (jax.tree.map(jnp.shape, tree) for tree in (rate, state))
        if found != wanted:
            raise InputError(
                f"The model returns rates of shape {found} for a state of shape {wanted}. They "
                "must match. If some states are not columns of the data, give y0= and observe=."
            )
        return ravel(rate).astype(y.dtype)

    def observe(self, t: Array, y: Float[Array, " n"], args: PyTree) -> Float[Array, " c"]:
        columns = self.plan.columns
        if self.observer is None:
            return y[np.array(self.plan.direct, int)]
        values = self._call(self.observer, t, y, args)
        if isinstance(values, dict):
            if missing := [name for name in columns if name not in values]:
                raise InputError(f'observe returns no "{missing[0]}", a column of the data.')
            values = [values[name] for name in columns]
        values = ravel(values)
        if values.size != len(columns):
            raise InputError(
                f"observe returns {values.size} values, but the data has {len(columns)} columns: "
                f"{', '.join(columns)}."
            )
        return values.astype(y.dtype)

    def initial(self, args: PyTree, first: Float[Array, " c"], row: Array) -> Float[Array, " n"]:
        if self.plan.listed:
            return jnp.asarray(self.y0[0])[row].ravel()
        parts = [
            jnp.zeros(shape) if isinstance(entry, str) else self.evaluate(entry, args)
            for entry, shape in zip(self.y0, self.plan.shapes, strict=True)
        ]
        taken = np.array([c is not None for c in self.plan.from_data])
        if not taken.any():
            return ravel(parts)
        return jnp.where(
            taken, first[np.array([c or 0 for c in self.plan.from_data])], ravel(parts)
        )

    def breaks(self, args: PyTree) -> Float[Array, " b"] | None:
        return None if self.breaker is None else ravel(self.evaluate(self.breaker, args))

    def events(self) -> list[Event]:
        given = self.triggers.function if isinstance(self.triggers, BoundMethod) else self.triggers
        given = given(self.model) if callable(given) else given
        given = [] if given is None else given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(event, Event) for event in given):
            raise InputError(
                "events must be a ude.Event, a list of them, or a function of the model that "
                "returns them."
            )

        def flat(event: Event) -> Event:
            return dataclasses.replace(
                event,
                condition=functools.partial(self._call, event.condition),
                reset=event.reset and (lambda *point: ravel(self._call(event.reset, *point))),
            )

        return [flat(event) for event in given]  # pyright: ignore[reportArgumentType]

    def _call(self, function: Any, t: Array, y: Float[Array, " n"], args: PyTree) -> Any:
        if isinstance(function, BoundMethod):
            return function.function(self.model, t, self.unravel(y), args)
        return function(t, self.unravel(y), args)

    def evaluate(self, entry: Any, args: PyTree) -> Any:
        entry = entry.function if isinstance(entry, BoundMethod) else entry
        return entry(self.model, args) if callable(entry) else entry


def ravel(tree: PyTree) -> Array:
    leaves = [jnp.ravel(jnp.asarray(leaf)) for leaf in jax.tree.leaves(tree)]
    return jnp.concatenate(leaves) if leaves else jnp.zeros(0)
