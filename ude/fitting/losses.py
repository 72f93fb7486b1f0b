"""Residuals whose half sum of squares is a negative log-likelihood, up to a constant."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ude.core.errors import InputError
from ude.data.dataset import Dataset

LOGARITHMIC = ("log", "lognormal")
HUBER = 1.345  # Noise levels beyond which the robust loss grows linearly: 95 % efficient.
_SOFT = 1e4
WORST = 0.5 * (720 * _SOFT) ** 2
"""The charge for each point of a failed trajectory. No point that was solved can cost as much."""


class Loss(eqx.Module):
    kind: str = eqx.field(static=True)
    spread: Float[np.ndarray, " c"]
    """The size of each column's residuals about its mean, or one size for all columns."""
    floor: Float[np.ndarray, " c"]
    function: Callable[..., Any] | None = None
    """A user's own loss. Only the first-order stages and L-BFGS see it."""

    @property
    def first_weight(self) -> np.ndarray:
        """One over the noise that is assumed until it is estimated: a tenth of the spread."""
        return 10 / np.asarray(self.spread)

    def residuals(self, predicted: Array, observed: Array, weight: Array) -> Array:
        if self.kind in LOGARITHMIC:
            r = self._log(predicted) - jnp.log(observed)
        elif self.kind == "poisson":
            r = _deviance(self._log(predicted), observed)
        else:
            r = predicted - observed
        r = r * weight
        if self.kind == "robust":
            far = jnp.maximum(jnp.abs(r), HUBER)
            r = jnp.where(far > HUBER, jnp.sign(r) * jnp.sqrt(HUBER * (2 * far - HUBER)), r)
        # A wild start keeps a finite loss and a useful slope; ordinary residuals are unchanged.
        return _SOFT * jnp.arcsinh(r / _SOFT)

    def _log(self, x: Array) -> Array:
        """The logarithm, continued through zero so that a negative prediction is led back."""
        return jnp.arcsinh(x / (2 * self.floor)) + jnp.log(self.floor)


def _deviance(log_mean: Array, count: Array) -> Array:
    some = count > 0
    d = log_mean - jnp.log(jnp.where(some, count, 1.0))
    near = jnp.abs(d) < 1e-3
    safe = jnp.where(near, 1.0, d)
    ratio = jnp.where(near, 1 + d / 3 + d * d / 12, 2 * (jnp.expm1(safe) - safe) / safe**2)
    return jnp.where(
        some, d * jnp.sqrt(ratio * jnp.where(some, count, 1.0)), 2**0.5 * jnp.exp(d / 2)
    )


def own_cost(function: Callable[..., Any], predicted: Array, observed: Array, seen: Array) -> Array:
    """A user's loss on each trajectory. A missing cell is passed as a perfect prediction."""
    predicted = jnp.where(seen, predicted, observed)
    cost = jax.vmap(function)(predicted, observed)
    cost = jnp.where(seen, cost, 0.0) if cost.shape == seen.shape else cost
    return cost.reshape(len(cost), -1).sum(axis=1)


def check_domain(kind: Any, data: Dataset) -> None:
    if kind not in (*LOGARITHMIC, "poisson"):
        return
    for name, t, y in zip(data.ids, data.ts, data.ys, strict=True):
        if (bad := y < 0 if kind == "poisson" else y <= 0).any():
            row, column = np.argwhere(bad)[0]
            where = "" if data.single else f' in trajectory "{name}"'
            need = "counts, 0 or more" if kind == "poisson" else "values above 0"
            raise InputError(
                f'The loss "{kind}" needs {need}, but "{data.columns[column]}" is '
                f'{y[row, column]:g} at time {t[row]:g}{where}. Use the loss "scaled", or leave '
                "that cell empty."
            )


def make_loss(loss: str | Callable[..., Any], data: Dataset) -> Loss:
    kind = "scaled" if callable(loss) else loss
    check_domain(kind, data)
    columns = [y[np.isfinite(y)] for y in np.concatenate(data.ys).T]
    spread = np.array([spread_of(y) for y in columns])
    least = np.array([y[y > 0].min() if (y > 0).any() else 1.0 for y in columns])
    if kind in (*LOGARITHMIC, "poisson"):
        # The square root evens out the variance of counts, as the logarithm does that of ratios.
        steady = (lambda y: 2 * np.sqrt(y)) if kind == "poisson" else np.log
        spread = np.array([(steady(y).std() if len(y) else 0.0) or 1.0 for y in columns])
    if kind in ("squares", *LOGARITHMIC, "poisson"):
        counts = [len(y) for y in columns]
        spread = np.full_like(spread, np.sqrt(np.average(spread**2, weights=counts)))
    if kind == "transitions":
        gaps = np.concatenate([np.diff(t) for t in data.ts])
        spread = spread / np.sqrt(gaps[gaps > 0].mean() if gaps.any() else 1.0)
    return Loss(kind, spread, 1e-6 * least)


def spread_of(values: np.ndarray, otherwise: float = 1.0) -> float:
    """The standard deviation or, for values that do not vary, their size."""
    size = float(np.abs(values).max(initial=0.0))
    spread = float((values / size).std()) * size if size else 0.0
    return spread if spread > 1e-9 * size else size or otherwise
