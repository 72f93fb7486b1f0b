"""Switches on states. Their times are not known ahead, so steps cannot land on them."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.models.equations import Equations
from ude.models.graph import Graph

_ORDERS = ("<", "<=", ">", ">=")
_POINTS = 256


def windows(graph: Graph, outputs: Iterable[int]) -> list[int]:
    """The nodes that hold between two values of a state, as `a < x < b` and `abs(x - a) < w` do."""
    nodes, moving = graph.nodes, graph.depends("state")

    def tested(index: int) -> set[int]:
        op, args, _ = nodes[index]
        if op == "!=":  # the second half of an `and`
            return tested(args[0])
        return {a for a in args if moving[a]} if op in _ORDERS else set()

    found = []
    for index in graph.needed(outputs):
        op, args, _ = nodes[index]
        small = args[op[0] == ">"] if op in _ORDERS else None
        if (op in ("where", "*") and tested(args[0]) & tested(args[1])) or (
            small is not None and moving[small] and nodes[small].op == "abs"
        ):
            found.append(index)
    return found


def jumps(model: Equations) -> list[int]:
    """The switches on states at which a rate jumps, or may. `where(x > 1, x - 1, 0)` only bends."""
    graph, found = model.system.graph, []
    moving = graph.depends("state")
    for index in graph.needed(model.system.rates):
        op, args, _ = graph.nodes[index]
        if op in (*_ORDERS, "sign", "floor") and moving[index]:
            states = [a for a in args if graph.nodes[a].op == "state" and op != "floor"]
            limit = [a for a in args if a not in states[:1]]
            if not states or _jumps_at(model, str(graph.nodes[states[0]].value), limit):
                found.append(index)
    return found


def _jumps_at(model: Equations, state: str, limit: list[int]) -> bool:
    """Whether the rates jump as a state passes a node, or zero, at any of some random points."""
    if state in model.uses("state", limit):
        return True
    rng, place = np.random.default_rng(0), model.system.states.index(state)

    def draw(*shape: int) -> np.ndarray:
        return 10 ** rng.uniform(-3, 3, (_POINTS, *shape))

    def at_one(t: Any, y: Any, args: Any) -> Array:
        edge = model.at(t, y, args)(limit)[0] if limit else 0.0
        offsets = jnp.array([-1e-14, 1e-14, -1e-6, 1e-6, -1e-2, 1e-2]) * jnp.where(
            edge == 0, 1e-9, edge
        )
        rates = jax.vmap(lambda offset: model(t, y.at[place].set(edge + offset), args))(offsets)
        across, rounding = jnp.abs(rates[1] - rates[0]), 1e-9 * jnp.abs(rates[0])
        return jnp.any(across > 0.1 * jnp.ptp(rates, axis=0) + rounding)

    args = tuple({name: draw() for name in model.uses(op)} for op in ("covariate", "input"))
    with jax.enable_x64():
        points = draw(), draw(len(model.system.states)), args
        return bool(eqx.filter_jit(jax.vmap(at_one))(*points).any())
