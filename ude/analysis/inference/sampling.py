"""The No-U-Turn sampler (Hoffman and Gelman, 2014) on a target, by blackjax.

The chains are one batch, so each leapfrog step is one launch of the solver's kernel. They move in
coordinates that have no bounds, and in which the curvature at the optimum is the identity. The
warm-up has windows, as Stan's does, in which all chains learn one mass matrix together.
"""

import functools
import itertools
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import dual_averaging_adaptation
from jaxtyping import Array

from ude.analysis.inference.target import Target, polished
from ude.core.errors import UdeError
from ude.optim.monitor import Monitor

_CHUNK = 10  # Steps in one compiled call.
_WINDOWS = (0.1, 0.25, 0.45, 0.8)  # As shares of the warm-up. Each one's draws set the mass.
_DENSE = 64  # Coordinates up to which the warm-up learns their correlations.


class Chains(NamedTuple):
    """Each array starts with `(chains, draws)`."""

    values: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray]
    """By ArviZ's names."""


class _Coordinates:
    """Near a bound, `x` is the softplus of a free coordinate, on the scale of its own sd."""

    def __init__(self, target: Target, centre: np.ndarray, curvature: np.ndarray) -> None:
        covariance = np.linalg.inv(curvature + np.eye(len(centre)))
        self.target, self.root = target, np.linalg.cholesky((covariance + covariance.T) / 2)
        self.soft = np.minimum(np.sqrt(covariance.diagonal()), (target.upper - target.lower) / 4)
        self.centre, self.size = centre, len(centre)

    def __call__(self, v: Array) -> tuple[Array, Array, Array]:
        """`x`, the latent coordinates, and the log of the volume's change."""
        lower, upper = self.target.lower, self.target.upper
        w, slope = self.centre + self.root @ v[: self.size], 1.0
        x = jnp.asarray(w)
        for side, bound in ((1, lower), (-1, upper)):
            beyond = side * (np.nan_to_num(bound, posinf=0, neginf=0) - w) / self.soft
            x += np.isfinite(bound) * side * self.soft * jax.nn.softplus(beyond)
            slope -= np.isfinite(bound) * jax.nn.sigmoid(beyond)
        return x, v[self.size :], jnp.log(slope).sum()


def run_chains(
    target: Target, chains: int, draws: int, warmup: int, seed: int, monitor: Monitor
) -> Chains:
    """If it is stopped after the warm-up, it gives the draws so far."""
    target.width(1)
    with monitor.running("curvature"):
        best = polished(target, target.start, monitor)
    if not np.isfinite(best.cost):
        raise UdeError("The fit has no likelihood at its estimates, so there is nothing to draw.")
    space, rng = _Coordinates(target, best.z, best.curvature), np.random.default_rng(seed)
    size = space.size + target.latent

    def log_density(v: Array) -> Array:
        x, latent, volume = space(v)
        found = volume - target.cost(x, latent)
        return jnp.where(jnp.isfinite(found), found, -jnp.inf)

    begin, adapt, settled = dual_averaging_adaptation(0.85)
    kernel = blackjax.nuts.build_kernel()

    def step(mass: Array, carry: Any, given: Any) -> Any:
        (state, tuning), (key, warming) = carry, given
        length = jnp.where(warming, jnp.exp(tuning.log_step_size), settled(tuning))
        state, info = kernel(key, state, log_density, length, mass)
        tuned = adapt(tuning, info.acceptance_rate)
        tuning = jax.tree.map(lambda new, old: jnp.where(warming, new, old), tuned, tuning)
        statistics = {
            "lp": state.logdensity,
            "diverging": info.is_divergent,
            "n_steps": info.num_integration_steps,
            "acceptance_rate": info.acceptance_rate,
            "energy": info.energy,
        }
        values = target.values(*space(state.position)[:2])
        return (state, tuning), (values, statistics, state.position)

    @jax.jit
    def advance(mass: Array, carry: Any, keys: Array, warming: Array) -> Any:
        def chain(carry: Any, keys: Array) -> Any:
            return jax.lax.scan(functools.partial(step, mass), carry, (keys, warming))

        return jax.vmap(chain)(carry, keys)

    start = jax.jit(jax.vmap(lambda v: (blackjax.nuts.init(v, log_density), begin(0.5))))
    restart = jax.jit(jax.vmap(lambda tuning: begin(settled(tuning))))
    # Chains start apart, and at each known optimum, so that R-hat shows those that do not meet.
    modes = [best.z, *target.others]
    centres = [np.linalg.solve(space.root, modes[k % len(modes)] - best.z) for k in range(chains)]
    centres = np.pad(centres, ((0, 0), (0, target.latent)))
    away = rng.normal(size=centres.shape) * (0.1 if target.has_weights else 1.0)
    with monitor.running("start"):
        for _ in range(30):
            carry = start(centres + away)
            sound = np.isfinite(carry[0].logdensity + carry[0].logdensity_grad.sum(axis=1))
            if sound.all():
                break
            away[~sound] /= 2
        else:
            raise UdeError("The posterior has no finite gradient near the estimates.")
    # Weak types would change with the first steps, and each change would compile them anew.
    carry = jax.device_get(carry)
    total = -(-(warmup + draws) // _CHUNK) * _CHUNK
    windows = [int(share * warmup) // _CHUNK for share in _WINDOWS]
    mass, parts = np.eye(size) if size <= _DENSE else np.ones(size), []
    with monitor.running("keys"):
        keys = np.asarray(jax.random.split(jax.random.PRNGKey(seed), (chains, total)))
        restart(carry[1])
    for done in range(0, total, _CHUNK):
        rows = np.arange(done, done + _CHUNK)
        with monitor.running("chains"):
            carry, found = advance(mass, carry, keys[:, rows], rows < warmup)
            parts.append(jax.device_get(found))
        for first, last in itertools.pairwise(windows):
            if first < last == len(parts):
                mass = _learned(mass, np.concatenate([part[2] for part in parts[first:]], axis=1))
                carry = jax.device_get((carry[0], restart(carry[1])))
        where = ("warm-up", done, warmup) if done < warmup else ("sampling", done - warmup, draws)
        monitor.report(*where, -float(parts[-1][1]["lp"].mean()))
        if monitor.should_stop():
            break
    if len(parts) * _CHUNK < warmup + 4:
        raise UdeError("The sampler was stopped in its warm-up, so it has no draws.")
    kept = jax.tree.map(lambda *each: np.concatenate(each, 1)[:, warmup : warmup + draws], *parts)
    return Chains(*kept[:2])


def _learned(before: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The inverse mass matrix: the covariance within the chains, drawn towards the last one."""
    apart = (positions - positions.mean(axis=1, keepdims=True)).reshape(-1, len(before))
    squares = apart.T @ apart if before.ndim == 2 else (apart**2).sum(axis=0)
    worth = 20 + 5 * len(before) * (before.ndim == 2)
    return (squares + worth * before) / (len(apart) + worth)


def diagnose(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of `(chains, draws, values)`: rank-normalised split R-hat, and the bulk effective size."""
    both = jax.jit(lambda x: (blackjax.diagnostics.rhat(x), blackjax.diagnostics.ess_bulk(x)))
    return tuple(np.atleast_1d(each) for each in jax.device_get(both(draws)))  # pyright: ignore[reportReturnType]
