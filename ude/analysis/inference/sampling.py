"""The No-U-Turn sampler (Hoffman and Gelman, 2014) on a target, with Stan's warm-up, by blackjax.

The chains are one batch, so each leapfrog step is one launch of the solver's kernel. They move in
coordinates that have no bounds, and in which the curvature at the optimum is the identity.
"""

from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation import window_adaptation
from jaxtyping import Array

from ude.analysis.inference.target import Target, polished
from ude.core.errors import UdeError
from ude.optim.monitor import Monitor

_CHUNK = 10  # Steps in one compiled call.
_DENSE = 24  # Coordinates up to which the warm-up learns their correlations.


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

    # The curvature is worth more than the first windows' few draws, so it counts as 50 of them.
    begin, adapt, settled = window_adaptation.base(size > _DENSE, 0.85, None, 50.0)
    kernel = blackjax.nuts.build_kernel()

    def step(carry: Any, given: Any) -> Any:
        (state, tuning), (key, stage, warming) = carry, given
        length = jnp.where(warming, tuning.step_size, settled(tuning)[0])
        state, info = kernel(key, state, log_density, length, tuning.inverse_mass_matrix)
        tuned = adapt(tuning, stage, state.position, info.acceptance_rate)
        tuning = jax.tree.map(lambda new, old: jnp.where(warming, new, old), tuned, tuning)
        statistics = {
            "lp": state.logdensity,
            "diverging": info.is_divergent,
            "n_steps": info.num_integration_steps,
            "acceptance_rate": info.acceptance_rate,
            "energy": info.energy,
        }
        return (state, tuning), (target.values(*space(state.position)[:2]), statistics)

    @jax.jit
    def advance(carry: Any, keys: Array, stages: Array, warming: Array) -> Any:
        return jax.vmap(lambda c, k: jax.lax.scan(step, c, (k, stages, warming)))(carry, keys)

    start = jax.jit(jax.vmap(lambda v: (blackjax.nuts.init(v, log_density), begin(v, 0.5))))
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
    stages = np.zeros((total, 2), int)
    stages[:warmup] = window_adaptation.build_schedule(warmup)
    keys, parts = jax.random.split(jax.random.key(seed), (chains, total)), []
    for done in range(0, total, _CHUNK):
        rows = np.arange(done, done + _CHUNK)
        with monitor.running("chains"):
            carry, found = advance(carry, keys[:, rows], stages[rows], rows < warmup)
            parts.append(jax.device_get(found))
        where = ("warm-up", done, warmup) if done < warmup else ("sampling", done - warmup, draws)
        monitor.report(*where, -float(parts[-1][1]["lp"].mean()))
        if monitor.should_stop():
            break
    if len(parts) * _CHUNK < warmup + 4:
        raise UdeError("The sampler was stopped in its warm-up, so it has no draws.")
    kept = jax.tree.map(lambda *each: np.concatenate(each, 1)[:, warmup : warmup + draws], *parts)
    return Chains(*kept)


def diagnose(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of `(chains, draws, values)`: rank-normalised split R-hat, and the bulk effective size."""
    both = jax.jit(lambda x: (blackjax.diagnostics.rhat(x), blackjax.diagnostics.ess_bulk(x)))
    return tuple(np.atleast_1d(each) for each in jax.device_get(both(draws)))  # pyright: ignore[reportReturnType]
