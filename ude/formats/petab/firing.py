"""SBML's events at the start of a period, where a solve itself fires none."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ude.models.equations import Equations

_SPARE = 16  # firings at one instant, beyond two for each event


def tests(model: Equations, t: Any, y: Float[Array, " n"]) -> Bool[Array, " events"]:
    at, triggers = model.at(t, y, None), model.system.triggers
    holding = [(at([each.test])[0] != 0) | (at([each.margin])[0] > 0) for each in triggers]
    return jnp.array(holding, bool)


def opened(
    model: Equations, t: Any, y: Float[Array, " n"], held: Bool[Array, " events"], instant: float
) -> tuple[Float[Array, " n"], Any]:
    """The state and the time an instant after the start of a period, with its events done."""
    if any(node.op == "instant" for node in model.system.graph.nodes):  # as in t == 1 or t == 2
        y = fired(model, t, y, held)
        held = tests(model, t, y)
    return fired(model, t + instant, y + instant * model(t, y), held), t + instant


def fired(
    model: Equations, t: Any, y: Float[Array, " n"], held: Bool[Array, " events"]
) -> Float[Array, " n"]:
    """The state after each event whose test has turned true, and those that it sets off.

    It is NaN if they go on setting each other off.
    """
    triggers = model.system.triggers

    def fire_one(_: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        y, held = carry
        now, at = tests(model, t, y), model.at(t, y, None)
        due = now & ~held
        first = due & (jnp.cumsum(due) == 1)
        for index, trigger in enumerate(triggers):
            y = jnp.where(first[index], jnp.stack(at(trigger.after)), y)
        return y, (held & now) | first

    y, held = jax.lax.fori_loop(0, 2 * len(triggers) + _SPARE, fire_one, (y, held))
    return jnp.where((tests(model, t, y) & ~held).any(), jnp.nan, y)
