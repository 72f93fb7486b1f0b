"""Watches the equations call their networks, also from inside vmap, cond, scan and jit.

A value cannot be carried out of such a transformation by hand. So a probe gives its inputs a name,
and the named values are then read from the traced program.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jaxtyping import Array, Float

from ude.core.errors import InputError
from ude.core.jaxprs import all_equations
from ude.fitting.unknowns import Layout
from ude.models.network import Network

_MARK = "ude.input"


class _Probe(eqx.Module):
    """Stands in for a network."""

    network: Any
    answer: Any
    number: int = eqx.field(static=True)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        ours = isinstance(self.network, Network)
        x = self.network.join(*inputs) if ours else jnp.ravel(jnp.asarray(inputs[0], float))
        # Each input has its own name, so that every axis that it gains is one of calls.
        for i in range(len(x)):
            checkpoint_name(x[i], f"{_MARK} {self.number} {i}")
        return self.network(*inputs, **options) if self.answer is None else self.answer

    def __getattr__(self, name: str) -> Any:
        if name == "network" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.network, name)


def tap(
    layout: Layout, shared: Any, point: Any, outputs: Sequence[Any], kinds: Any = Network
) -> tuple[Array, list[Float[Array, "calls inputs"]]]:
    """The rates and columns at one point, and the inputs of each network's calls.

    A network whose entry in `outputs` is None answers for itself. A call in a branch that is not
    taken has NaN inputs, and a network that is never called has the shape (0, 0).
    """

    def evaluate() -> Array:
        own, t, y, args, signals = point
        system = layout.fill(layout.arrays(shared, False, float) | layout.arrays(own, True, float))
        nodes, tree = jax.tree.flatten(system, is_leaf=lambda node: isinstance(node, kinds))
        answers = zip(outputs, itertools.count())
        probes = [_Probe(x, *next(answers)) if isinstance(x, kinds) else x for x in nodes]
        system, third = jax.tree.unflatten(tree, probes), (args, signals) if signals else args
        return jnp.concatenate([system.rate(t, y, third), system.observe(t, y, third)])

    (result,), marks = _read(jax.make_jaxpr(evaluate)(), [])
    found: list[dict[int, list[Array]]] = [{} for _ in outputs]
    for name, value in marks:
        number, i = map(int, name.split()[1:])
        found[number].setdefault(i, []).append(jnp.ravel(value))
    return result, [
        jnp.stack([jnp.concatenate(parts) for parts in each.values()], axis=1)
        if each
        else jnp.zeros((0, 0))
        for each in found
    ]


def _is_mark(eqn: Any) -> bool:
    return eqn.primitive.name == "name" and eqn.params["name"].startswith(_MARK)


def _marks(eqn: Any) -> list[str]:
    inner = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in all_equations(jaxpr))
    return [e.params["name"] for e in (eqn, *inner) if _is_mark(e)]


def _read(closed: Any, args: Sequence[Any]) -> tuple[list[Any], list[tuple[str, Array]]]:
    """A program's results, and its named values in the order of its equations."""
    jaxpr = getattr(closed, "jaxpr", closed)
    holders = [eqn for eqn in jaxpr.eqns if _marks(eqn)]
    outvars = [*jaxpr.outvars, *(var for eqn in holders for var in eqn.invars)]
    wider = jaxpr.replace(outvars=outvars, debug_info=jaxpr.debug_info.with_unknown_names())
    values = iter(jax.core.eval_jaxpr(wider, getattr(closed, "consts", ()), *args))
    results, marks = [next(values) for _ in jaxpr.outvars], []
    for eqn in holders:
        marks += zip(_marks(eqn), _within(eqn, [next(values) for _ in eqn.invars]), strict=True)
    return results, marks


def _within(eqn: Any, args: list[Any]) -> Iterator[Array]:
    kind = eqn.primitive.name
    if kind == "name":
        yield args[0]
    elif kind == "cond":
        for k, branch in enumerate(eqn.params["branches"]):
            yield from (jnp.where(args[0] == k, x, jnp.nan) for _, x in _read(branch, args[1:])[1])
    elif kind == "scan":
        yield from _scanned(eqn, args)
    elif kind in ("jit", "closed_call", "checkpoint", "remat2") or kind.startswith("custom_"):
        body = eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr")
        yield from (x for _, x in _read(body, args)[1])
    else:
        raise InputError(
            f"A network is called inside a {kind} loop, where its inputs cannot be measured. Use "
            "lax.scan or jax.vmap, or call it before the loop."
        )


def _scanned(eqn: Any, args: list[Any]) -> list[Array]:
    body = eqn.params["jaxpr"]
    # Constants come first, then the carry, then what is scanned over, which has one more axis.
    whole = sum(a.ndim == v.aval.ndim for a, v in zip(body.in_avals, eqn.invars, strict=True))
    kept = sum(a.ndim == v.aval.ndim for a, v in zip(body.out_avals, eqn.outvars, strict=True))

    def turn(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Array]]:
        results, marks = _read(body, [*args[: whole - kept], *carry, *rows])
        return results[:kept], [x for _, x in marks]

    order = {name: eqn.params[name] for name in ("length", "reverse")}
    return jax.lax.scan(turn, args[whole - kept : whole], args[whole:], **order)[1]
