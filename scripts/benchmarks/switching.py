"""What switches cost: a solve's gradient with them and without, on the fused engine."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import ude

from . import cases
from .compare import Row
from .measure import timed
from .routes import ude_route

_BOUNCE = ude.Event(lambda t, y, p: y[0], lambda t, y, p: y.at[1].multiply(-p[1]), direction="down")


def _fall(t: Any, y: Any, p: Any) -> Any:
    return jnp.stack([y[1], -p[0]])


def _row(case: str, route: str, prepare: Callable[[], Callable[[], Any]]) -> Row:
    start = time.perf_counter()
    jax.block_until_ready((task := prepare())())
    first = time.perf_counter() - start
    return {"case": case, "n": 10_000, "route": route, "first_seconds": first} | timed(task)


def costs() -> Iterator[Row]:
    """Run it with an empty `UDE_CACHE_DIR`, so that each first call includes its compilation."""
    rng = np.random.default_rng(0)
    y0s = jnp.asarray(np.outer(rng.uniform(1, 5, 10_000), [1, 0]))
    ps = jnp.asarray(rng.uniform([9.81, 0.8], [9.81, 0.95], (10_000, 2)))
    ude.solve(lambda t, y, _: -y, 1.0, [0, 1], method="tsit5").ys.block_until_ready()
    for route, events in (("falling", None), ("bouncing", _BOUNCE)):

        def loss(ps: Any, events: Any = events) -> Any:
            ts = np.linspace(0, 3, 11)
            return ude.solve_ensemble(_fall, y0s, ts, ps, events=events, method="tsit5").ys.sum()

        run = jax.jit(jax.value_and_grad(loss))
        yield _row("balls", route, lambda run=run: lambda: run(ps))
    for name, activation in (("tanh", jnp.tanh), ("relu", jax.nn.relu)):
        net = eqx.nn.MLP(3, 3, 32, 1, activation=activation, key=jax.random.key(0))
        case = replace(cases.case("B"), model=cases.LorenzUde(net))
        yield _row("B", name, lambda case=case: ude_route(case).prepare(1.0))
