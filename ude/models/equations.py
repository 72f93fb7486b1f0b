"""The module that a config's expressions become."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ude.core import marks
from ude.core.forcing import Event, SelfTimed
from ude.models.evaluate import Evaluation
from ude.models.events import EventNodes
from ude.models.graph import ExpressionGraph
from ude.models.network import Network
from ude.models.observations import Observation
from ude.models.parameters import unwrap
from ude.models.switches import Switch, find_switches, own_breaks, timing_parameters

_APART = 2.0**-47  # 32 roundings of a float64


@dataclass(frozen=True)
class EquationNodes:
    """Which nodes of a graph are a model's rates and observables."""

    graph: ExpressionGraph
    states: tuple[str, ...]
    rates: tuple[int, ...]
    observed: tuple[int, ...]
    triggers: tuple[EventNodes, ...] = ()
    noise: tuple[int, ...] = ()
    dosing: tuple[tuple[str, int], ...] = ()
    """The text and the node of each lag, fraction, rate and duration of a dose."""
    algebraic: tuple[str, ...] = ()
    """The states whose entry in `rates` is a constraint, which is kept at zero."""
    defined: tuple[tuple[str, int], ...] = ()
    observations: tuple[Observation | None, ...] = ()
    """For each column, if any has one: an observation model whose arguments are nodes."""

    def __post_init__(self) -> None:
        events = (node for each in self.triggers for node in (each.test, *each.after))
        arguments = jax.tree.leaves(self.observations)
        others = [
            *self.observed,
            *arguments,
            *events,
            *self.noise,
            *(node for _, node in self.dosing),
        ]
        for index in self.graph.needed(others):
            if self.graph.nodes[index].op == "delay":
                expression, start, end = self.graph.origins[index]
                fix = "Give it a state of its own, as in constraints: {z: 'z - delay(x, tau)'}."
                raise expression.error(
                    "has a delay, which only equations and constraints may use.", start, end, fix
                )

    @functools.cached_property
    def delayed(self) -> bool:
        return bool(self.graph.uses(self.rates, "delay"))

    @property
    def totals(self) -> list[int]:
        return [c for c, each in enumerate(self.observations) if each and each.is_total]

    @property
    def dynamics(self) -> list[int]:
        """Every node that a solve evaluates."""
        events = (node for each in self.triggers for node in (each.test, *each.after))
        return [*self.rates, *events, *self.noise]

    @functools.cached_property
    def switches(self) -> list[Switch]:
        return find_switches(self.graph, self.dynamics)

    @functools.cached_property
    def timing(self) -> list[str]:
        return timing_parameters(self.graph, self.rates)

    def __repr__(self) -> str:
        return f"System(states={self.states})"


class Equations(SelfTimed):
    """A right-hand side written as expressions. The state is a vector, in the written order.

    `args` is None or maps names to numbers: the covariates, and any parameter to replace.
    """

    parameters: dict[str, Any]
    networks: dict[str, Network]
    slack: dict[str, float]
    """How far each state may stray outside a function's domain."""
    system: EquationNodes = eqx.field(static=True)

    def __call__(self, t: ArrayLike, y: Float[Array, " n"], args: Any = None) -> Float[Array, " n"]:
        # Its breaks do not foresee a pulse that a delay repeats.
        with contextlib.nullcontext() if self.system.delayed else jax.named_scope(marks.TIMED):
            return jnp.stack(self.at(t, y, args, apart=True)(self.system.rates))

    def observe(self, t: ArrayLike, y: Float[Array, " n"], args: Any = None) -> Any:
        """A vector or, if any column has an observation model, a list."""
        point, models = self.at(t, y, args), self.system.observations
        values = point(self.system.observed)
        if not models:
            return jnp.stack(values)
        found = jax.tree.map(lambda node: point([node])[0], models)
        return [
            value if model is None else eqx.tree_at(lambda m: m.value, model, value)
            for value, model in zip(values, found, strict=True)
        ]

    def defined(self, t: ArrayLike, y: Float[Array, " n"], args: Any = None) -> dict[str, Array]:
        """The definitions, but for those that read the past."""
        delayed = self.system.graph.depends("delay")
        nodes = {name: node for name, node in self.system.defined if not delayed[node]}
        return dict(zip(nodes, self.at(t, y, args)(list(nodes.values())), strict=True))

    def noise(self, t: ArrayLike, y: Float[Array, " n"], args: Any = None) -> Float[Array, " n"]:
        return jnp.stack(self.at(t, y, args)(self.system.noise))

    def breaks(self, args: Any, start: Any, end: Any, *, ensemble: bool) -> Array | None:
        return own_breaks(self, args, start, end, ensemble)

    def events(self) -> list[Event]:
        def event(trigger: EventNodes) -> Event:
            return Event(
                lambda t, y, args: self.at(t, y, args)([trigger.margin])[0],
                lambda t, y, args: jnp.stack(self.at(t, y, args)(trigger.after)),
                direction="both" if trigger.both_ways else "up",
                stop=trigger.stop,
            )

        return [event(trigger) for trigger in self.system.triggers]

    def mass(self) -> list[bool] | None:
        algebraic = self.system.algebraic
        return [name not in algebraic for name in self.system.states] if algebraic else None

    def at(self, t: Any, y: Any, args: Any, *, apart: bool = False) -> Evaluation:
        """The values of the expressions at one point. With no `y`, those that need no state.

        Jumps at the very same time cannot each get their own derivative. With `apart`, each array
        that moves one is changed in its last bits, by a different amount.
        """
        args, inputs = args if isinstance(args, tuple) else (args, None)
        parameters = unwrap(self.parameters) | (args or {})
        for place, name in enumerate(self.system.timing if apart else (), 1):
            if eqx.is_array(value := parameters[name]):
                parameters[name] = value + jax.lax.stop_gradient(value * (place * _APART))
        leaves: dict[str, Mapping[str, Any]] = {
            "state": {} if y is None else dict(zip(self.system.states, y, strict=True)),
            "parameter": parameters,
            "covariate": args or {},
            "input": inputs or {},
            "network": self.networks,
        }
        dtype = jnp.result_type(float if y is None else jnp.asarray(y), 0.0)
        return Evaluation(self.system.graph, t, leaves, self.slack, dtype)

    def uses(self, op: str, nodes: Iterable[int] | None = None) -> list[str]:
        return self.system.graph.uses(self.system.dynamics if nodes is None else nodes, op)


@dataclass(frozen=True)
class InitialValue:
    """An initial value that is an expression of parameters and covariates."""

    graph: ExpressionGraph
    node: int

    def __call__(self, model: Any, args: Any) -> Array:
        return self.at(model, args)([self.node])[0]

    def at(self, model: Any, args: Any) -> Evaluation:
        leaves = {"covariate": args or {}}
        if isinstance(model, Equations):
            leaves |= {
                "parameter": unwrap(model.parameters) | (args or {}),
                "network": model.networks,
            }
        return Evaluation(self.graph, None, leaves, {}, jnp.result_type(float))
