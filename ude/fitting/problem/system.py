"""A model with its initial values, observables, breaks and events, on one flat state vector."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ude.core.errors import InputError
from ude.core.forcing import Event
from ude.fitting.distributions import Noise
from ude.models.equations import Equations
from ude.models.observations import Observation, expected, is_observation
from ude.models.parameters import Parameter, is_parameter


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
    totals: tuple[int, ...] = ()
    """The columns that hold what a running total has gained since the row before."""
    noise: tuple[Noise, ...] = ()
    """Each column's observation model, unless the fit has a named loss."""
    regressors: tuple[tuple[str, int], ...] = ()
    """Each regressor's name, with a column whose observations need it, or with -1."""

    @property
    def has_memory(self) -> bool:
        """Whether a row's prediction needs more than the state at an earlier row's time."""
        return self.delayed or bool(self.totals)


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
    spreads: tuple[Any, ...]
    """For each column, the sd or size that the fit estimates unasked, or None."""
    plan: StatePlan = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(
        self,
        model: Any,
        y0: PyTree,
        observe: Any,
        breaks: Any,
        plan: StatePlan,
        events: Any = None,
        guesses: Sequence[float] = (),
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
        guesses = guesses or [1.0] * len(plan.noise)
        # A size of a million cannot be told from a Poisson's infinite one.
        self.spreads = tuple(
            Parameter(guess, min=0, max=1e6 if each.family.counts else None, name=column)
            if each.estimated
            else None
            for column, each, guess in zip(plan.columns, plan.noise, guesses, strict=False)
        )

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

    def observations(self, t: Array, y: Float[Array, " n"], args: PyTree) -> list[Observation]:
        """What the observer gives, in the order of the columns. One may be an array of several."""
        if self.observer is None:
            return [Observation(y[np.array(self.plan.direct, int)])]
        values, columns = self._observed(t, y, args), self.plan.columns
        if isinstance(values, dict):
            if missing := [name for name in columns if name not in values]:
                raise InputError(f'observe returns no "{missing[0]}", a column of the data.')
            values = [values[name] for name in columns]
        leaves = jax.tree.leaves(values, is_leaf=is_observation)
        found = [leaf if is_observation(leaf) else Observation(leaf) for leaf in leaves]
        if (count := sum(jnp.size(each.value) for each in found)) != len(columns):
            raise InputError(
                f"observe returns {count} values, but the data has {len(columns)} columns: "
                f"{', '.join(columns)}."
            )
        return found

    def _observed(self, t: Array, y: Float[Array, " n"], args: PyTree) -> Any:
        """Away from the data's rows, each regressor is one."""
        if ones := {name: 1.0 for name, _ in self.plan.regressors}:
            own, *inputs = args if isinstance(args, tuple) else (args,)
            args = (ones | (own or {}), *inputs) if inputs else ones | (own or {})
        return self._call(self.observer, t, y, args)

    def observe(self, t: Array, y: Float[Array, " n"], args: PyTree) -> Float[Array, " c"]:
        return ravel(expected(self.observations(t, y, args))).astype(y.dtype)

    def noise(self, t: Array, y: Float[Array, " n"], args: PyTree) -> Float[Array, "c 2"]:
        """Each column's spread and shape, as `Cells` has them."""

        def first(each: Observation, *choices: Any) -> Array:
            given = next(x for x in choices if x is not None)
            return jnp.broadcast_to(jnp.ravel(jnp.asarray(given)), jnp.size(each.value))

        found = self.observations(t, y, args)
        given = ravel([first(each, each.sd, each.size, 1.0) for each in found])
        spread = [given[c] if own is None else own for c, own in enumerate(self.spreads)]
        shape = ravel([first(each, each.df, each.trials, 4.0) for each in found])
        return jnp.stack([ravel(spread), shape], axis=-1).astype(y.dtype)

    def derived(self, t: Array, y: Float[Array, " n"], args: PyTree) -> dict[str, Array]:
        """A config's definitions, and what `observe` names beyond the columns."""
        found = self.model.defined(t, y, args) if isinstance(self.model, Equations) else {}
        if self.observer and isinstance(named := self._observed(t, y, args), dict):
            found |= {str(name): expected(value) for name, value in named.items()}
        taken = {*self.plan.columns, *self.plan.states}
        found = {name: ravel(value) for name, value in found.items() if name not in taken}
        return {name: value[0].astype(y.dtype) for name, value in found.items() if value.size == 1}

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


def with_regressors(args: PyTree, regressors: dict[str, Any]) -> PyTree:
    """The `args` of an observer."""
    if regressors and not isinstance(args, dict | None):
        raise InputError("observe finds the data's regressors in args, so args must be a dict.")
    return (args or {}) | regressors if regressors else args
