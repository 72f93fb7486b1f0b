"""Optimisers that need the gradient alone: any of optax's, and L-BFGS-B."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
import scipy
from jaxtyping import Array

from ude.optim.monitor import Monitor
from ude.optim.multistart import LocalMinimum

Slope = tuple[tuple[int, float], np.ndarray]
"""A point's rank, as `Quadratic.rank`, and the gradient of its cost."""


def projected_step(
    optimizer: optax.GradientTransformation,
    z: Array,
    state: optax.OptState,
    value: Array,
    gradient: Array,
    value_fn: Callable[[Array], Array],
    bounds: tuple[Any, Any],
) -> tuple[Array, optax.OptState]:
    """One update, cut at the bounds. An optimiser that searches a line calls `value_fn`."""
    updates, state = optax.with_extra_args_support(optimizer).update(
        gradient, state, z, value=value, grad=gradient, value_fn=value_fn
    )
    return jnp.clip(z + jnp.asarray(updates), *bounds), state


def lbfgs(
    slope: Callable[[np.ndarray], Slope],
    z: np.ndarray,
    bounds: tuple[Any, Any],
    iterations: int,
    monitor: Monitor,
    report: Callable[[int, LocalMinimum], None],
    *,
    unitless: bool = False,
    flat: float = 1e-5,
) -> LocalMinimum:
    """SciPy's L-BFGS-B (Byrd, Lu, Nocedal and Zhu, 1995). It returns the best point that it met.

    Its tolerances are shares of the first cost, unless the cost is `unitless`, as a log-likelihood
    is; it then ends once no slope exceeds `flat`.

    A point with more failures than the best, or with no finite gradient, is stepped back from.
    """

    def evaluate(z: np.ndarray) -> tuple[tuple[int, float], np.ndarray, bool]:
        # SciPy hides its state, so a resumed fit leads it through the same answers again.
        rank, gradient = monitor.call(z, lambda: slope(z))
        return rank, gradient, bool(np.isfinite([rank[1], *gradient]).all())

    rank, _, smooth = evaluate(z)
    best, steps = LocalMinimum(rank, z, False), iter(range(1, iterations + 2))
    if not smooth or monitor.should_stop():
        return best._replace(spoiled=None if smooth else z)
    unit = 1.0 if unitless else abs(best.cost) + 1e-300
    first = best.cost / unit

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        rank, gradient, smooth = evaluate(z)
        # The line search needs a finite value to back away from.
        if rank[0] > best.rank[0] or not smooth:
            return first + max(abs(first), 1.0), np.zeros(len(z))
        best = LocalMinimum(rank, z.copy(), False) if rank < best.rank else best
        return min(rank[1] / unit, first + 1e3 * (1 + abs(first))), gradient / unit

    def watch(_: np.ndarray) -> None:
        report(next(steps), best)
        if monitor.should_stop():
            raise StopIteration

    tolerances = {"gtol": flat} if unitless else {"ftol": 1e-12, "gtol": 1e-9}
    found = scipy.optimize.minimize(
        objective,
        z,
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(*bounds),
        callback=watch,
        options={"maxiter": iterations, "maxcor": 30, **tolerances},
    )
    return best._replace(converged=found.status != 1)
