"""`ude.fit` of a large ensemble, beside the loop that a user would write over the same solver."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import ude

from .cases import LorenzUde
from .compare import Row

TS, TEST, BATCH, RATES, MOST_STEPS = np.linspace(0, 1, 11), 1000, 64, (3e-3, 1e-2, 3e-2), 16_000
CENTRE, SIZE = np.array([0, 0, 25.0]), 10.0


def _paths(term: Any, y0s: Any, ps: Any, **options: Any) -> Any:
    return ude.solve_ensemble(LorenzUde(term), y0s, TS, ps, method="tsit5", **options).ys


def with_fit(ys: np.ndarray, ps: np.ndarray) -> Any:
    model, data = LorenzUde(ude.Network(3, hidden=[32])), ude.Dataset(TS, ys)
    return ude.fit(model, data, args=ps, method="tsit5", precision="float32").model.net


def by_hand(ys: np.ndarray, ps: np.ndarray, steps: int, rate: float) -> Any:
    """Adam on minibatches, with scaled inputs, clipped gradients and a rate that decays."""
    net = eqx.nn.MLP(3, 3, 32, 1, jnp.tanh, key=jax.random.key(0))
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(rate, steps))
    )

    def scaled(net: Any) -> Callable[[Any], Any]:
        return lambda u: SIZE * net((u - CENTRE) / SIZE)

    @eqx.filter_jit
    def step(net: Any, state: Any, ys: Any, ps: Any) -> Any:
        slope = eqx.filter_grad(lambda n: jnp.mean((_paths(scaled(n), ys[:, 0], ps) - ys) ** 2))
        updates, state = optimizer.update(slope(net), state)
        return eqx.apply_updates(net, updates), state

    state = optimizer.init(eqx.filter(net, eqx.is_array))
    for batch in np.random.default_rng(0).integers(len(ys), size=(steps, BATCH)):
        net, state = step(net, state, ys[batch], ps[batch])
    return scaled(jax.block_until_ready(net))


def _timed(route: Callable[..., Any], ys: np.ndarray, ps: np.ndarray, *options: Any) -> Row:
    with tempfile.TemporaryDirectory() as os.environ["UDE_CACHE_DIR"]:
        began = time.perf_counter()
        term = route(ys[TEST:], ps[TEST:], *options)
        seconds = time.perf_counter() - began
        errors = _paths(term, ys[:TEST, 0], ps[:TEST], rtol=1e-5) - ys[:TEST]
        # One path that takes the other wing would decide a mean.
        return {"seconds": seconds, "error": float(np.median(np.mean(errors**2, (1, 2)) ** 0.5))}


def _afresh(*arguments: Any) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_timed, *arguments).result()


def to_equal_error(n: int) -> Iterator[Row]:
    """The loop gets the best of three rates, and twice the steps until its error is as small."""
    rng, case, steps = np.random.default_rng(0), {"case": "loop", "n": n}, 2000
    y0s = rng.uniform([-15, -20, 5], [15, 20, 40], (n + TEST, 3))
    ps = np.float32(rng.uniform(0.8, 1.2, (n + TEST, 3)) * [10, 28, 8 / 3])
    with jax.enable_x64():
        ys = np.asarray(_paths(lambda u: u, y0s, ps, rtol=1e-9), np.float32)
    yield case | {"route": "ude.fit"} | (ours := _afresh(with_fit, ys, ps))
    while steps <= MOST_STEPS:
        rows = {rate: _afresh(by_hand, ys, ps, steps, rate) for rate in RATES}
        rate = min(rows, key=lambda rate: np.nan_to_num(rows[rate]["error"], nan=np.inf))
        yield case | {"route": f"own loop, {steps} steps at {rate}"} | rows[rate]
        if rows[rate]["error"] <= ours["error"]:
            return
        steps *= 2
