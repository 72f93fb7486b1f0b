"""Likelihoods: all that ude knows about each named loss, in one record.

An error is a prediction less its observation, or the difference of their logs. Divided by the
noise level it is r, whose density is proportional to exp(-misfit(r)). A fit minimises the sum of
the misfits as half a sum of squares, of the deviance residuals sign(r) sqrt(2 misfit(r)).

A new likelihood is a subclass with a `misfit`, and an entry in `LIKELIHOODS`.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Float

from ude.core.errors import InputError
from ude.data.dataset import Dataset
from ude.fitting.distributions import (
    DISTRIBUTIONS,
    Cells,
    Distribution,
    Noise,
    Symmetric,
    censored,
)

_LEAST_NOISE = 1e-9  # Of a column's spread. An exact fit would have no finite likelihood.
_GRID_STEP = 2.0**-8
_GRID = np.exp(np.arange(-40, 40, _GRID_STEP))
_SOFT = 1e4
WORST = 0.5 * (720 * _SOFT) ** 2
"""The charge for each point of a failed trajectory. No point that was solved can cost as much."""


@dataclasses.dataclass(frozen=True)
class Likelihood(abc.ABC):
    noise: Literal["column", "shared", "spread", "known"] = "column"
    """Each column has its own level; all have one; or one in proportion to its spread; or none."""
    log: float = 0.0
    """If errors are differences of logs, the natural log of their base."""
    stepwise: bool = False
    """Whether each row is forecast from the one before, as suits the paths of an SDE."""

    counts: ClassVar[bool] = False
    """Whether it gives the chance of a whole number, and not a density."""

    @abc.abstractmethod
    def misfit(self, r: Any, xp: Any) -> Any:
        """Even, and 0 at 0. `xp` is NumPy or `jax.numpy`."""

    @property
    def distribution(self) -> str | None:
        """Its name as an observation model, if it has one."""
        return None

    def errors(self, predicted: Array, observed: Any, log: Any = jnp.log) -> Array:
        return (log(predicted) - jnp.log(observed)) / self.log if self.log else predicted - observed

    def residuals(self, r: Array) -> Array:
        size = jnp.maximum(jnp.abs(r), 1e-3)
        return r * jnp.sqrt(2 * self.misfit(size, jnp)) / size

    def outside(self, observed: np.ndarray) -> tuple[np.ndarray, str]:
        """Marks the observations that it cannot explain, and says what they should be."""
        return (observed <= 0) & bool(self.log), "values above 0"

    def stabilised(self, observed: np.ndarray) -> np.ndarray:
        """On the scale on which their variance does not depend on their size."""
        return np.log(observed) / self.log if self.log else observed

    def deviation(self, observed: np.ndarray, noise: Any) -> np.ndarray:
        """The noise of each observation, in the data's own units."""
        return noise * (np.abs(observed) * self.log if self.log else np.ones_like(observed))

    def squares(self, residuals: np.ndarray) -> np.ndarray:
        """The noise level is the one that brings their mean to `mean_square`."""
        return residuals**2

    @functools.cached_property
    def mean_square(self) -> float:
        return float(2 * self.misfit(_GRID, np) @ self._masses / self.normaliser)

    @functools.cached_property
    def normaliser(self) -> float:
        return float(self._masses.sum())

    @property
    def _masses(self) -> np.ndarray:
        """The integral of exp(-misfit) over all r, by the trapezoid rule in log |r|."""
        return 2 * _GRID_STEP * _GRID * np.exp(-self.misfit(_GRID, np))

    def costs(self, r: Any, noise: Any, observed: np.ndarray, xp: Any) -> Any:
        """Minus the log of each observation's density, in the data's own units."""
        return self.misfit(r, xp) + xp.log(self.normaliser * self.deviation(observed, noise))

    def maximum(
        self, errors: Sequence[np.ndarray], observed: Sequence[np.ndarray], sizes: Sequence[Any]
    ) -> tuple[float, int]:
        """The log-likelihood at the best noise levels, and how many those are.

        Each argument has an entry for each column. `sizes` are known factors on the noise.
        """
        spreads = [spread_of(self.stabilised(y)) for y in observed]
        if self.noise == "spread":
            sizes, spreads = [a * b for a, b in zip(sizes, spreads, strict=True)], [1.0]
        scaled = [r / size for r, size in zip(errors, sizes, strict=True)]
        if self.noise == "column":
            levels = list(map(self.best_noise, scaled, spreads))
        else:
            levels = [self.best_noise(np.concatenate(scaled), max(spreads))] * len(scaled)
        columns = zip(scaled, levels, sizes, observed, strict=True)
        total = sum(self.costs(r / s, s * size, y, np).sum() for r, s, size, y in columns)
        return -float(total), len(levels) if self.noise == "column" else 1

    def best_noise(self, errors: np.ndarray, spread: float) -> float:
        def cost(log_noise: float) -> float:
            return self.misfit(errors / math.exp(log_noise), np).sum() + len(errors) * log_noise

        least = _LEAST_NOISE * spread
        bounds = math.log(least), math.log(2 * max(np.abs(errors).max(), least))
        return math.exp(scipy.optimize.minimize_scalar(cost, bounds=bounds, method="bounded").x)  # pyright: ignore[reportAttributeAccessIssue]


class Normal(Likelihood):
    def misfit(self, r: Any, xp: Any) -> Any:
        return r**2 / 2

    @property
    def distribution(self) -> str | None:
        return "poisson" if self.counts else "lognormal" if self.log else "normal"

    def residuals(self, r: Array) -> Array:
        return r

    def best_noise(self, errors: np.ndarray, spread: float) -> float:
        return max(float(np.mean(errors**2)) ** 0.5, _LEAST_NOISE * spread)


class Laplace(Likelihood):
    def misfit(self, r: Any, xp: Any) -> Any:
        return xp.abs(r)


class Huber(Likelihood):
    """Quadratic in the middle and linear beyond, with the noise of Huber's (1964) proposal 2."""

    KNEE = 1.345  # Noise levels. It is then 95 % as efficient as least squares on normal errors.
    mean_square = 0.7102  # Of min(r², KNEE²), for standard normal r.  # pyright: ignore[reportAssignmentType]

    def misfit(self, r: Any, xp: Any) -> Any:
        near = xp.minimum(xp.abs(r), self.KNEE)
        return near * (xp.abs(r) - near / 2)

    def squares(self, residuals: np.ndarray) -> np.ndarray:
        return np.minimum(residuals**2, self.KNEE**2)


class Poisson(Normal):
    """Counts. Its errors are their deviance residuals already (McCullagh and Nelder, 1989)."""

    counts = True

    def errors(self, predicted: Array, observed: Any, log: Any = jnp.log) -> Array:
        some = observed > 0
        count = jnp.where(some, observed, 1.0)
        d = log(predicted) - jnp.log(count)
        near = jnp.abs(d) < 1e-3
        safe = jnp.where(near, 1.0, d)
        ratio = jnp.where(near, 1 + d / 3 + d * d / 12, 2 * (jnp.expm1(safe) - safe) / safe**2)
        return jnp.where(some, d * jnp.sqrt(ratio * count), 2**0.5 * jnp.exp(d / 2))

    def outside(self, observed: np.ndarray) -> tuple[np.ndarray, str]:
        return observed < 0, "counts, 0 or more"

    def stabilised(self, observed: np.ndarray) -> np.ndarray:
        return 2 * np.sqrt(observed)

    def deviation(self, observed: np.ndarray, noise: Any) -> np.ndarray:
        return np.sqrt(np.abs(observed))

    def maximum(
        self, errors: Sequence[np.ndarray], observed: Sequence[np.ndarray], sizes: Sequence[Any]
    ) -> tuple[float, int]:
        y = np.concatenate(observed)
        mean = np.maximum(y - np.concatenate(errors), 0)
        return float((scipy.special.xlogy(y, mean) - mean - scipy.special.gammaln(y + 1)).sum()), 0


LIKELIHOODS: dict[str, Likelihood] = {
    "scaled": Normal("spread"),
    "squares": Normal("shared"),
    "log": Normal("shared", log=1.0),
    "gaussian": Normal(),
    "lognormal": Normal(log=1.0),
    "poisson": Poisson("known"),
    "robust": Huber(),
    "transitions": Normal(stepwise=True),
}


BY_COLUMN = "by column"
"""In a summary, the loss of a fit whose columns have observation models."""


def likelihood_of(loss: Any) -> Likelihood:
    """A loss that is not in the table, such as a user's function, is scored as "scaled" is."""
    return LIKELIHOODS.get(loss if isinstance(loss, str) else "", LIKELIHOODS["scaled"])


class Loss(eqx.Module):
    """A likelihood by name, or an observation model for each column, with one table's scales.

    A search needs residuals that do not depend on the noise, so it takes each column's from a named
    likelihood. The stages that follow it are `exact`.
    """

    kind: str = eqx.field(static=True)
    spread: Float[np.ndarray, " c"]
    """The size of each column's errors about its mean, or one size for all columns."""
    floor: Float[np.ndarray, " c"]
    function: Callable[..., Any] | None = None
    """A user's own loss. Only the first-order stages and L-BFGS see it."""
    noise: tuple[Noise, ...] = eqx.field(static=True, default=())
    exact: bool = eqx.field(static=True, default=False)

    @property
    def likelihood(self) -> Likelihood:
        return LIKELIHOODS[self.kind]

    @property
    def first_weight(self) -> np.ndarray:
        """One over the noise that is assumed until it is estimated: a tenth of the spread."""
        return 10 / np.asarray(self.spread)

    @property
    def is_tempered(self) -> bool:
        """Whether the model gives the noise. A weight is then one, less any overdispersion."""
        return self.exact if self.noise else self.likelihood.noise == "known"

    @property
    def families(self) -> list[Distribution]:
        if self.noise:
            return [each.family for each in self.noise]
        name, likelihood = self.likelihood.distribution, self.likelihood
        return [DISTRIBUTIONS[name] if name else Symmetric(likelihood.costs)] * len(self.spread)

    def residuals(self, predicted: Array, observed: Array, weight: Array) -> Array:
        def of(family: Distribution, c: Any) -> Array:
            likelihood = LIKELIHOODS[family.search] if self.noise else self.likelihood
            log = functools.partial(self._log, floor=self.floor[c])
            errors = likelihood.errors(predicted[..., c], observed[..., c], log)
            return likelihood.residuals(errors * weight[..., c])

        # A wild start keeps a finite loss and a useful slope; ordinary residuals are unchanged.
        return _SOFT * jnp.arcsinh(self._by_family(of) / _SOFT)

    def costs(self, at: Cells, observed: Array, sides: Array | None) -> Array:
        """Minus the log of each cell's likelihood. `sides` are those of censored cells' tails."""

        def of(family: Distribution, c: Any) -> Array:
            own, y = self.bounded(at, family, c), observed[..., c]
            if sides is None:
                return family.cost(y, own)
            tail = family.log_tail(y, own, sides[..., c] > 0)
            return jnp.where(sides[..., c] == 0, family.cost(y, own), -tail)

        return self._by_family(of)

    def scoring(self, at: Cells, observed: Array, sides: Array | None) -> Array:
        """Layers of residuals for Fisher scoring. The first is Pearson's, but for its sign."""
        layers = 1 + max(1 + (f.search == "robust") if f.spread else 0 for f in self.families)

        def of(family: Distribution, c: Any) -> Array:
            own, y = self.bounded(at, family, c), observed[..., c]
            found = family.scoring(y, own)
            found = jnp.stack([*found, *[jnp.zeros_like(found[0])] * (layers - len(found))])
            if sides is None:
                return found
            tail = jnp.sqrt(1e-30 - 2 * jnp.minimum(family.log_tail(y, own, sides[..., c] > 0), 0))
            alone = jnp.zeros_like(found).at[0].set(-sides[..., c] * tail)
            return jnp.where(sides[..., c] == 0, found, alone)

        return self._by_family(of)

    def bounded(self, at: Cells, family: Distribution, c: Any, xp: Any = jnp) -> Cells:
        """The columns `c`, within the domain of their distribution."""
        mean, spread, shape = (part[..., c] for part in at)
        if family.positive:
            mean = xp.exp(self._log(mean, self.floor[c], xp))
        least = _LEAST_NOISE * self.spread[c]
        return Cells(mean, xp.sqrt(spread**2 + least**2), xp.maximum(shape, 1e-9))

    def _by_family(self, function: Callable[[Distribution, Any], Array]) -> Array:
        """`function(family, its columns)` for each distribution, joined along the last axis."""
        groups: dict[Distribution, list[int]] = {}
        for c, family in enumerate(self.families):
            groups.setdefault(family, []).append(c)
        if len(groups) == 1:
            return function(next(iter(groups)), slice(None))
        parts = [function(family, np.array(columns)) for family, columns in groups.items()]
        return jnp.concatenate(parts, axis=-1)[..., np.argsort(np.concatenate([*groups.values()]))]

    @staticmethod
    def _log(x: Array, floor: Any, xp: Any = jnp) -> Array:
        """The logarithm, continued through zero so that a negative prediction is led back."""
        return xp.arcsinh(x / (2 * floor)) + xp.log(floor)


def own_cost(function: Callable[..., Any], predicted: Array, observed: Array, seen: Array) -> Array:
    """A user's loss on each trajectory. A missing cell is passed as a perfect prediction."""
    predicted = jnp.where(seen, predicted, observed)
    cost = jax.vmap(function)(predicted, observed)
    cost = jnp.where(seen, cost, 0.0) if cost.shape == seen.shape else cost
    return cost.reshape(len(cost), -1).sum(axis=1)


def check_domain(loss: Any, data: Dataset) -> None:
    likelihood = likelihood_of(loss)
    if not likelihood.outside(np.concatenate(data.ys))[0].any():
        return
    for name, t, y in zip(data.ids, data.ts, data.ys, strict=True):
        bad, need = likelihood.outside(y)
        for row, column in np.argwhere(bad):
            where = "" if data.single else f' in trajectory "{name}"'
            raise InputError(
                f'The loss "{loss}" needs {need}, but "{data.columns[column]}" is '
                f'{y[row, column]:g} at time {t[row]:g}{where}. Use the loss "scaled", or leave '
                "that cell empty."
            )


def make_loss(loss: str | Callable[..., Any], data: Dataset, noise: tuple[Noise, ...] = ()) -> Loss:
    if noise:
        return _of_columns(data, noise)
    check_domain(loss, data)
    likelihood = likelihood_of(loss)
    columns = [y[np.isfinite(y)] for y in np.concatenate(data.ys).T]
    spread = np.array([_stabilised_spread(likelihood, y) for y in columns])
    if likelihood.log or likelihood.noise in ("shared", "known"):
        counts = [len(y) for y in columns]
        spread = np.full_like(spread, np.sqrt(np.average(spread**2, weights=counts)))
    if likelihood.stepwise:
        gaps = np.concatenate([np.diff(t) for t in data.ts])
        spread = spread / np.sqrt(gaps[gaps > 0].mean() if gaps.any() else 1.0)
    return Loss("scaled" if callable(loss) else loss, spread, _floors(columns))


def _of_columns(data: Dataset, noise: tuple[Noise, ...]) -> Loss:
    ys = censored(noise, np.concatenate(data.ys), data.censored and np.concatenate(data.censored))[
        0
    ]
    columns = [
        y[np.isfinite(y) & ~n.family.outside(y)[0]] for n, y in zip(noise, ys.T, strict=True)
    ]
    searches = (LIKELIHOODS[each.family.search] for each in noise)
    spread = np.array(list(map(_stabilised_spread, searches, columns)))
    return Loss("gaussian", spread, _floors(columns), noise=noise)


def _stabilised_spread(likelihood: Likelihood, y: np.ndarray) -> float:
    # The size of a log depends on the units, so only its changes count.
    return spread_of(likelihood.stabilised(y / y[:1] if likelihood.log else y))


def _floors(columns: list[np.ndarray]) -> np.ndarray:
    return 1e-6 * np.array([y[y > 0].min() if (y > 0).any() else 1.0 for y in columns])


def spread_of(values: np.ndarray, otherwise: float = 1.0) -> float:
    """The standard deviation or, for values that do not vary, their size."""
    size = float(np.abs(values).max(initial=0.0))
    spread = float((values / size).std()) * size if size else 0.0
    return spread if spread > 1e-9 * size else size or otherwise
