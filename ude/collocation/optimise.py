"""The two ways to lower the residuals. Each yields its point and loss after every step."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ude.collocation.programs import Programs
from ude.collocation.terms import Points
from ude.core.errors import UdeError

_PROBE = 0.1  # The share of a step at which the residuals' bend is measured.
_MOST_BEND = 0.75
_OVERFIT = 10.0


def _squares(residuals: Any) -> float:
    return sum(float(np.sum(np.square(r))) for r in jax.device_get(residuals))


def marquardt(
    programs: Programs, z: np.ndarray, points: Sequence[Points], rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, float]]:
    """Levenberg-Marquardt with geodesic acceleration. It ends when no step lowers the loss."""
    residuals = jax.device_get(programs.residuals(z, points))
    loss, damping, free = _squares(residuals), None, np.ones(len(z))
    for taken in itertools.count():
        if taken % 5 == 4:
            points = _renewed(programs, z, points, residuals, rng)
            residuals = jax.device_get(programs.residuals(z, points))
            loss = _squares(residuals)
        curvature = programs.curvature(z, points, free)
        top = max(float(jnp.diagonal(block, 0, 1, 2).max()) for block in curvature)
        if not np.isfinite(top):
            raise UdeError(
                "The residuals have a derivative that is not finite. Look for a root, a power or "
                "an absolute value at zero, or in the branch of a `where` that is not taken."
            )
        damping = max(damping or 1e-2 * top, 1e-15 * top)
        for refusals in range(1, 9):
            step, gradient = _bent_step(programs, z, points, free, curvature, damping, residuals)
            trial = np.clip(z + step, programs.lower, programs.upper)
            found = jax.device_get(programs.residuals(trial, points))
            if _squares(found) < loss:
                break
            damping *= 2 ** (refusals + 1)
        else:
            return
        z, residuals, loss, damping = trial, found, _squares(found), damping / 3
        pinned = ((z <= programs.lower) & (gradient > 0)) | ((z >= programs.upper) & (gradient < 0))
        free = 1.0 - pinned
        yield z, loss


def _renewed(
    programs: Programs,
    z: np.ndarray,
    points: Sequence[Points],
    residuals: list[np.ndarray],
    rng: np.random.Generator,
) -> list[Points]:
    """Where the fields fit their points far better than new ones, the worst new ones move in.

    That gathers points at a front. The first half stays, to keep the whole domain covered.
    """
    renewed, (fresh, found) = list(points), programs.elsewhere(z, points, rng)
    for i, (old, new, here, there) in enumerate(zip(points, fresh, residuals, found, strict=True)):
        if (count := len(old.x) // 16) and _squares([there]) > _OVERFIT * _squares([here]):
            worst, half = np.argsort(-np.sum(there**2, axis=1))[:count], len(old.x) // 2
            x = np.asarray(old.x)
            x = np.concatenate([x[:half], x[half + count :], new.x[worst]])
            renewed[i] = old._replace(x=jnp.asarray(x))
    return renewed


def _bent_step(
    programs: Programs,
    z: np.ndarray,
    points: Sequence[Points],
    free: np.ndarray,
    curvature: Any,
    damping: float,
    residuals: list[np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """A step, with a second-order correction that follows a curved valley, and the gradient."""
    fixed = (z, points, free, programs.factor(curvature, damping), damping)
    step, slopes, gradient = jax.device_get(programs.solve(*fixed, residuals))
    ahead = jax.device_get(programs.residuals(z + _PROBE * step, points))
    bend = [
        2 / _PROBE * ((a - r) / _PROBE - slope)
        for a, r, slope in zip(ahead, residuals, slopes, strict=True)
    ]
    correction = np.asarray(programs.solve(*fixed, bend)[0])
    trusted = np.linalg.norm(correction) < _MOST_BEND * np.linalg.norm(step)
    return step + correction / 2 if trusted else step, gradient


def first_order(
    programs: Programs, z: Any, points: Sequence[Points], optimizer: Any
) -> Iterator[tuple[Any, float]]:
    state = optimizer.init(z)
    while True:
        z, state, loss = programs.descend(optimizer, z, state, points)
        if not np.isfinite(loss := float(loss)):
            raise UdeError("The loss is no longer finite. Lower the optimiser's learning rate.")
        yield z, loss
