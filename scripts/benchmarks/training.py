"""A whole fit of a network with two hidden layers of 64: `ude.fit`, and a plain script."""

import time
from collections.abc import Iterator
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import ude

from .compare import Row

STATES, NOISE, TS = 8, 0.05, np.linspace(0, 2, 11)
BATCH, RATE, MOST_STEPS = 1024, 3e-2, 16_000


class Ring(eqx.Module):
    missing: Any

    def __call__(self, t: Any, u: Any, _: Any) -> Any:
        return jnp.roll(u, 1) - jnp.roll(u, -1) - 0.1 * u + self.missing(u)


def _law(u: Any) -> Any:
    return jnp.sin(jnp.roll(u, 2)) * jnp.tanh(u)


@eqx.filter_jit
def _solve(model: Ring, y0s: Any, rtol: float, most_steps: int = 4096) -> Any:
    def one(y0: Any) -> Any:
        return diffrax.diffeqsolve(
            *(diffrax.ODETerm(model), diffrax.Tsit5(), 0, TS[-1], None, y0),
            saveat=diffrax.SaveAt(ts=jnp.asarray(TS, y0.dtype)),
            stepsize_controller=diffrax.PIDController(rtol, rtol / 100),
            adjoint=diffrax.RecursiveCheckpointAdjoint(most_steps),
            max_steps=most_steps,
        ).ys

    # On a GPU, the noise of TensorFloat-32 would take many more steps.
    with jax.default_matmul_precision("highest"):
        return jax.vmap(one)(y0s)


def paths(n: int, seed: int) -> np.ndarray:
    y0s = np.random.default_rng(seed).normal(size=(n, STATES))
    with jax.enable_x64():
        return np.asarray(_solve(Ring(_law), y0s, 1e-7))


def with_ude(y0s: np.ndarray, ys: np.ndarray, test: np.ndarray) -> Row:
    start = time.perf_counter()
    model = Ring(ude.Network(STATES, STATES, hidden=[64, 64]))
    result = ude.fit(model, ude.Dataset(TS, ys), y0=y0s)
    seconds = time.perf_counter() - start
    with jax.enable_x64():
        error = np.sqrt(np.mean((_solve(result.model, test[:, 0], 1e-6) - test) ** 2))
    return {"route": "ude.fit", "seconds": seconds, "error": float(error)}


def by_hand(y0s: Any, ys: Any, test: np.ndarray, steps: int, rate: float = RATE) -> Row:
    """Adam on minibatches in float32, at a rate that decays."""
    start = time.perf_counter()
    net = eqx.nn.MLP(STATES, STATES, 64, 2, jnp.tanh, key=jax.random.key(0))
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))
    model, state = Ring(net), optimizer.init(eqx.filter(Ring(net), eqx.is_array))

    @eqx.filter_jit
    def step(model: Ring, state: Any, y0s: Any, ys: Any) -> tuple[Ring, Any]:
        gradient = eqx.filter_grad(lambda m: jnp.mean((_solve(m, y0s, 1e-4, 64) - ys) ** 2))(model)
        updates, state = optimizer.update(gradient, state)
        return eqx.apply_updates(model, updates), state

    for batch in np.random.default_rng(0).integers(len(ys), size=(steps, BATCH)):
        model, state = step(model, state, y0s[batch], ys[batch])
    jax.block_until_ready(model)
    seconds = time.perf_counter() - start
    error = np.sqrt(np.mean((_solve(model, test[:, 0], 1e-5) - test) ** 2))
    return {"route": f"diffrax and optax, {steps} steps", "seconds": seconds, "error": float(error)}


def data(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Starts, noisy paths, and other paths without noise."""
    clean = paths(n, 0)
    return (
        clean[:, 0],
        clean + np.random.default_rng(2).normal(0, NOISE, clean.shape),
        paths(1000, 1),
    )


def to_equal_error(n: int) -> Iterator[Row]:
    """The script starts again with twice the steps until its test error is as small."""
    given, case, steps = data(n), {"case": "fit", "n": n}, 1000
    ours = with_ude(*given)
    yield case | ours
    while steps <= MOST_STEPS:
        yield case | (theirs := by_hand(*given, steps))
        if theirs["error"] <= ours["error"]:
            return
        steps *= 2
