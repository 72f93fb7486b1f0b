"""Warns when a solve is differentiated across a rate that jumps as a state passes a value.

The derivative of the steps leaves out how that moment moves. A test on a state is mostly harmless,
as in `where(x > 1, x - 1, 0)`, so the rates are compared on the two sides of where it turns.
"""

import functools
import warnings
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Float

from ude.core.errors import UdeWarning
from ude.core.jaxprs import CHECKED, all_equations, intermediate_size, user_line
from ude.core.problem import Field
from ude.solving.devices import NO_MESH

_SWITCHES = {"lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "argmax", "argmin"}
_PAIRS = 256
_NUMBERS = 2**22  # in one evaluation of all the pairs
_HALVINGS = 100
_WIDER = 4096
_SHARE = 0.15


def warn_of_jumps(field: Field) -> None:
    if (switch := _first_jump(field)) is not None:
        warnings.warn(
            f"{user_line(switch) or 'In the model'}: a rate jumps as a state passes a value. The "
            "solution is right, but its derivatives leave out how that moment moves, so they are "
            "wrong for a path that gets there. Smooth the switch, as in "
            "jax.nn.sigmoid((x - limit) / width), or let a ude.Event set a state that holds the "
            "mode.",
            UdeWarning,
            stacklevel=2,
        )


@functools.lru_cache(maxsize=32)
def _first_jump(field: Field) -> Any:
    switches = _switches(field.jaxpr.jaxpr)
    if not switches or not _is_safe_anywhere(field.jaxpr):
        return None
    pairs = int(np.clip(_NUMBERS // intermediate_size(field.jaxpr), 8, _PAIRS))
    which = np.arange(pairs) % len(switches)
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(NO_MESH):
        probe = jax.jit(functools.partial(_jumps, _showing(field.jaxpr, switches)))
        turned, jumped = (np.bincount(which, x) for x in probe(which, *_draw(field, pairs)))
    # At an absurd state rounding alone can look like a jump.
    found = np.flatnonzero(jumped > _SHARE * turned)
    return switches[found[0]] if len(found) else None


def _switches(jaxpr: Any) -> list[Any]:
    """The equations whose result changes in steps as the state does."""
    moving, found = {jaxpr.invars[1]}, []
    for eqn in jaxpr.eqns:
        read = [v for v in eqn.invars if isinstance(v, core.Var) and v in moving]
        moving.update(eqn.outvars if read else ())
        name = eqn.primitive.name
        whole = name == "convert_element_type" and not _is_real(eqn.outvars[0])
        stepped = (name in _SWITCHES or name == "rem" or whole) and any(map(_is_real, read))
        if stepped and CHECKED not in str(eqn.source_info.name_stack):
            found.append(eqn)
    return found


def _is_real(var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.floating)


def _is_safe_anywhere(closed: Any) -> bool:
    """A loop may never end, and a callback may raise, at a point that no solve would reach."""
    names = {eqn.primitive.name for eqn in all_equations(closed)}
    return not closed.effects and not any(n == "while" or "callback" in n for n in names)


def _showing(closed: Any, switches: list[Any]) -> Any:
    """The model as a function that gives its rates, and where each switch stands."""
    shown = [v for e in switches for v in (e.invars if e.primitive.name == "rem" else e.outvars)]
    jaxpr = closed.jaxpr.replace(outvars=[*closed.jaxpr.outvars, *shown])
    function = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, closed.consts))

    def evaluate(*inputs: Array) -> tuple[Array, list[Array]]:
        rates, *rest = function(*inputs)
        values = iter(rest)
        return rates, [
            jnp.trunc(next(values) / next(values)) if e.primitive.name == "rem" else next(values)
            for e in switches
        ]

    return evaluate


def _draw(field: Field, pairs: int) -> tuple[np.ndarray, list[Any]]:
    """Pairs of states over many decades, and one value for each of the model's other inputs."""
    rng = np.random.default_rng(0)
    decades = rng.choice([1, 3, 10], (pairs, 1, 1)) * rng.uniform(-1, 1, (pairs, 2, field.size))
    signed = rng.random((pairs, 1, 1)) < 0.5
    ends = 10**decades * np.where(signed, rng.choice([-1, 1], decades.shape), 1)
    inputs = [
        field.literals[k]
        if k in field.literals
        else rng.uniform(0.5, 1.5, spec.shape).astype(spec.dtype)
        if jnp.issubdtype(spec.dtype, jnp.inexact)
        else jnp.zeros(spec.shape, spec.dtype)
        for k, spec in enumerate(field.inputs)
    ]
    return ends.astype(field.dtype), inputs


def _jumps(
    evaluate: Any, which: Array, ends: Float[Array, "n 2 d"], inputs: list[Array]
) -> tuple[Array, Array]:
    """For each pair of states, whether switch `which` turns between them, and the rates jump."""

    def at(y: Array) -> tuple[Array, list[Array]]:
        return evaluate(inputs[0], y, *inputs[2:])

    sampled = jax.vmap(lambda y: at(y)[0])(ends.reshape(-1, ends.shape[-1]))
    usual = jnp.nanmedian(jnp.abs(sampled), axis=0)

    def one(k: Array, low: Array, high: Array) -> tuple[Array, Array]:
        first = at(low)[1]

        def has_turned(y: Array) -> Array:
            return jnp.stack([(a != b).any() for a, b in zip(at(y)[1], first, strict=True)])[k]

        def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bracket[0] + bracket[1]) / 2
            turned = has_turned(middle)
            return jnp.where(turned, bracket[0], middle), jnp.where(turned, middle, bracket[1])

        a, b = jax.lax.fori_loop(0, _HALVINGS, halve, (low, high))
        # Rounding stops the coordinates one by one, so the bracket itself gives no direction.
        way = jnp.abs(b - a).max() / jnp.abs(high - low).max() * (high - low)
        way = jnp.where(a == b, way, b - a) * _WIDER
        rates = jax.vmap(lambda y: at(y)[0])(jnp.stack([a, b, a - way, b + way]))
        rounding = 64 * jnp.finfo(a.dtype).eps * (jnp.abs(rates).max(axis=0) + usual)
        abrupt = jnp.abs(rates[1] - rates[0]) > 0.9 * jnp.ptp(rates, axis=0) + rounding
        turned = has_turned(high) & jnp.isfinite(rates).all()
        return turned, turned & abrupt.any()

    # A state that never moves, such as a mode that doses set, passes no value.
    still = (sampled == 0).all(axis=0)
    return jax.vmap(one)(which, ends[:, 0], jnp.where(still, ends[:, 0], ends[:, 1]))
