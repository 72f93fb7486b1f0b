"""The distributions of observations: their densities, tails, Fisher information and quantiles.

A fit follows one by Fisher scoring (Nelder and Wedderburn, 1972). If the information about a cell's
(mean, log spread, log shape) is RᵀR, and the gradient of its cost is g, then residuals R⁻ᵀg with
slopes R give Gauss-Newton's method that gradient and that curvature.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array


class Cells(NamedTuple):
    """The arguments of each observation's distribution."""

    mean: Any
    spread: Any
    """An sd, or a negative binomial's size."""
    shape: Any
    """Degrees of freedom, or trials."""


def _scipy() -> Any:
    import scipy.stats  # It is slow to import, and a fit does not need it.

    return scipy.stats


@dataclasses.dataclass(frozen=True)
class Distribution(abc.ABC):
    search: ClassVar[str] = "gaussian"
    """The named loss that stands in for it while the noise is not known."""
    spread: ClassVar[str | None] = "sd"
    counts: ClassVar[bool] = False
    positive: ClassVar[bool] = False
    """Whether its mean must be above zero."""

    @abc.abstractmethod
    def cost(self, y: Array, at: Cells) -> Array:
        """Minus the log of the density, or of a count's probability."""

    @abc.abstractmethod
    def log_tail(self, y: Array, at: Cells, above: Array) -> Array:
        """The log of the probability of a value above `y`, or else of one up to it."""

    @abc.abstractmethod
    def information(self, at: Cells) -> tuple[Any, ...]:
        """R's diagonal, and then the entry that joins the spread to the shape."""

    @abc.abstractmethod
    def law(self, at: Cells) -> Any:
        """As a frozen distribution of SciPy's."""

    def quantile(self, at: Cells, score: float, inflation: float = 1.0) -> np.ndarray:
        """At a standard normal `score`, if the variance is `inflation` times the law's own."""
        law, tail = self.law(at), _scipy().norm.sf(min(abs(score) * inflation**0.5, 8.0))
        found = law.isf(tail) if score > 0 else law.ppf(tail)
        if not self.counts:
            return found
        # Half of a count's own probability is in its tail (mid-P), or a band would hold too much.
        half = law.pmf(found) / 2
        beyond = law.sf(found) + half if score > 0 else law.cdf(found) - half
        return found - np.sign(score) * (beyond < tail * (tail < 0.25))

    def standardised(self, y: np.ndarray, at: Cells) -> np.ndarray:
        """The error, in units of the noise."""
        spread = self.scatter(at) * (np.sqrt(at.mean) if self.counts else 1.0)
        return (np.log(y / at.mean) if self.search == "lognormal" else y - at.mean) / spread

    def scatter(self, at: Cells) -> np.ndarray:
        """The sd of the errors that the loss `search` takes."""
        return at.spread

    def outside(self, y: np.ndarray) -> tuple[np.ndarray, str]:
        """Marks the observations that it cannot give, and says what they should be."""
        return (y < 0) & self.counts, "counts, 0 or more"

    def scoring(self, y: Array, at: Cells) -> list[Array]:
        """The residuals R⁻ᵀg, whose derivatives are R times those of the arguments."""
        moving = at.mean, jnp.log(at.spread), jnp.log(at.shape)
        fixed = jax.lax.stop_gradient(moving)
        R = self.information(jax.lax.stop_gradient(at))
        g = jax.grad(lambda x: self.cost(y, Cells(x[0], *map(jnp.exp, x[1:]))).sum())(fixed)
        change = [a - b for a, b in zip(moving, fixed, strict=True)]
        found = [g[i] / R[i] + R[i] * change[i] for i in range(min(len(R), 3))]
        if len(R) > 3:
            found[1] += R[3] * change[2]
            found[2] -= R[3] * g[1] / (R[1] * R[2])
        return found


def _log(probability: Array) -> Array:
    return jnp.log(probability + 1e-150)


@jax.custom_jvp
def _beta(a: Array, b: Array, x: Array) -> Array:
    """The regularised incomplete beta function. JAX has no derivative for its `a` and `b`."""
    return special.betainc(a, b, x)


@_beta.defjvp
def _beta_jvp(at: tuple[Array, ...], change: tuple[Array, ...]) -> tuple[Array, Array]:
    (a, b, x), step = at, jnp.finfo(at[2].dtype).eps ** (1 / 3)
    factors = 1 + step * jnp.array([[0, 1, -1, 0, 0], [0, 0, 0, 1, -1]], x.dtype)
    f = jax.vmap(lambda u, v: special.betainc(a * u, b * v, x))(*factors)
    inside = jnp.clip(x, step**3, 1 - step**3)
    density = (a - 1) * jnp.log(inside) + (b - 1) * jnp.log1p(-inside) - special.betaln(a, b)
    slopes = (f[1] - f[2]) / (2 * step * a), (f[3] - f[4]) / (2 * step * b), jnp.exp(density)
    return f[0], sum(s * d for s, d in zip(slopes, change, strict=True))  # pyright: ignore[reportReturnType]


def _beta_tail(a: Any, b: Any, x: Array, above: Array) -> Array:
    """`_beta`, or one less it, without cancellation."""
    sides = jnp.where(above, b, a), jnp.where(above, a, b), jnp.where(above, 1 - x, x)
    return _log(_beta(*(side.astype(x.dtype) for side in sides)))


class Normal(Distribution):
    def cost(self, y: Array, at: Cells) -> Array:
        return ((y - at.mean) / at.spread) ** 2 / 2 + jnp.log(at.spread * np.sqrt(2 * np.pi))

    def log_tail(self, y: Array, at: Cells, above: Array) -> Array:
        return special.log_ndtr(jnp.where(above, -1, 1) * (y - at.mean) / at.spread)

    def information(self, at: Cells) -> tuple[Any, ...]:
        return 1 / at.spread, 2**0.5

    def law(self, at: Cells) -> Any:
        return _scipy().norm(at.mean, at.spread)

    def quantile(self, at: Cells, score: float, inflation: float = 1.0) -> np.ndarray:
        return at.mean + at.spread * score * inflation**0.5


@dataclasses.dataclass(frozen=True)
class Symmetric(Normal):
    """With the density of a named loss. Its tails and information are taken as the normal's."""

    costs: Callable[..., Any]

    def cost(self, y: Array, at: Cells) -> Array:
        return self.costs((y - at.mean) / at.spread, at.spread, np.ones(()), jnp)


class LogNormal(Normal):
    search, positive = "lognormal", True

    def cost(self, y: Array, at: Cells) -> Array:
        return super().cost(jnp.log(y), at._replace(mean=jnp.log(at.mean))) + jnp.log(y)

    def log_tail(self, y: Array, at: Cells, above: Array) -> Array:
        return super().log_tail(jnp.log(y), at._replace(mean=jnp.log(at.mean)), above)

    def information(self, at: Cells) -> tuple[Any, ...]:
        return 1 / (at.spread * at.mean), 2**0.5

    def law(self, at: Cells) -> Any:
        return _scipy().lognorm(at.spread, scale=at.mean)

    def quantile(self, at: Cells, score: float, inflation: float = 1.0) -> np.ndarray:
        return at.mean * np.exp(at.spread * score * inflation**0.5)

    def outside(self, y: np.ndarray) -> tuple[np.ndarray, str]:
        return y <= 0, "values above 0"


class StudentT(Distribution):
    """Its information is that of Lange, Little and Taylor (1989)."""

    search = "robust"

    def cost(self, y: Array, at: Cells) -> Array:
        df, r = at.shape, (y - at.mean) / at.spread
        constant = special.gammaln(df / 2) - special.gammaln((df + 1) / 2) + jnp.log(np.pi * df) / 2
        return (df + 1) / 2 * jnp.log1p(r**2 / df) + jnp.log(at.spread) + constant

    def log_tail(self, y: Array, at: Cells, above: Array) -> Array:
        r = (y - at.mean) / at.spread
        return _beta_tail(
            at.shape / 2, at.shape / 2, (1 + r / jnp.sqrt(r**2 + at.shape)) / 2, above
        )

    def information(self, at: Cells) -> tuple[Any, ...]:
        df = jnp.minimum(at.shape, 300.0)  # Beyond, the differences below are rounding.
        scale = jnp.sqrt(2 * df / (df + 3))
        joint = -2 * df / ((df + 1) * (df + 3)) / scale
        own = df**2 / 4 * (special.polygamma(1, df / 2) - special.polygamma(1, (df + 1) / 2))
        own -= df * (df + 5) / (2 * (df + 1) * (df + 3))
        rest = jnp.sqrt(jnp.maximum(own - joint**2, 1e-6))
        return jnp.sqrt((df + 1) / (df + 3)) / at.spread, scale, rest, joint

    def law(self, at: Cells) -> Any:
        return _scipy().t(at.shape, at.mean, at.spread)


class Poisson(Distribution):
    search, spread, counts, positive = "poisson", None, True, True

    def cost(self, y: Array, at: Cells) -> Array:
        return at.mean - y * jnp.log(at.mean) + special.gammaln(y + 1)

    def log_tail(self, y: Array, at: Cells, above: Array) -> Array:
        tails = special.gammainc(y + 1, at.mean), special.gammaincc(y + 1, at.mean)
        return _log(jnp.where(above, *tails))

    def information(self, at: Cells) -> tuple[Any, ...]:
        return (at.mean**-0.5,)

    def law(self, at: Cells) -> Any:
        return _scipy().poisson(at.mean)

    def scatter(self, at: Cells) -> np.ndarray:
        return np.ones_like(at.mean)

    def quantile(self, at: Cells, score: float, inflation: float = 1.0) -> np.ndarray:
        if inflation <= 1:
            return super().quantile(at, score)
        return NegativeBinomial().quantile(at._replace(spread=at.mean / (inflation - 1)), score)


class NegativeBinomial(Distribution):
    search, spread, counts, positive = "poisson", "size", True, True

    def cost(self, y: Array, at: Cells) -> Array:
        mean, size = at.mean, at.spread
        ways = special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1)
        return size * jnp.log1p(mean / size) + y * jnp.log1p(size / mean) - ways

    def log_tail(self, y: Array, at: Cells, above: Array) -> Array:
        return _beta_tail(at.spread, y + 1, at.spread / (at.spread + at.mean), above)

    def information(self, at: Cells) -> tuple[Any, ...]:
        # That about the size has no closed form. This is a normal law's, of the same variance.
        share = at.mean / (at.mean + at.spread)
        return jnp.sqrt(share * at.spread) / at.mean, share / 2**0.5

    def law(self, at: Cells) -> Any:
        return _scipy().nbinom(at.spread, at.spread / (at.spread + at.mean))

    def scatter(self, at: Cells) -> np.ndarray:
        return np.sqrt(1 + at.mean / at.spread)


class Binomial(Distribution):
    search, spread, counts, positive = "poisson", None, True, True

    def _chance(self, at: Cells, xp: Any = jnp) -> Any:
        return xp.minimum(at.mean / at.shape, 1 - 1e-7)

    def cost(self, y: Array, at: Cells) -> Array:
        n, p = at.shape, self._chance(at)
        ways = special.gammaln(n + 1) - special.gammaln(y + 1) - special.gammaln(n - y + 1)
        return -ways - y * jnp.log(p) - (n - y) * jnp.log1p(-p)

    def log_tail(self, y: Array, at: Cells, above: Array) -> Array:
        return _beta_tail(jnp.maximum(at.shape - y, 1e-9), y + 1, 1 - self._chance(at), above)

    def information(self, at: Cells) -> tuple[Any, ...]:
        return ((at.mean * (1 - self._chance(at))) ** -0.5,)

    def law(self, at: Cells) -> Any:
        return _scipy().binom(np.round(at.shape).astype(int), self._chance(at, np))

    def scatter(self, at: Cells) -> np.ndarray:
        return np.sqrt(1 - self._chance(at, np))


DISTRIBUTIONS: dict[str, Distribution] = {
    "normal": Normal(),
    "lognormal": LogNormal(),
    "student_t": StudentT(),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
    "binomial": Binomial(),
}


class Noise(NamedTuple):
    """What is fixed about a column's observation model. Its fields are stored in this order."""

    distribution: str
    estimated: bool
    """Whether the fit adds its sd or size as an unknown."""
    lower_limit: float | None
    upper_limit: float | None

    @property
    def family(self) -> Distribution:
        return DISTRIBUTIONS[self.distribution]


def censored(noise: tuple[Noise, ...], ys: np.ndarray, codes: Any) -> tuple[np.ndarray, np.ndarray]:
    """The values, with the edge of its tail in a censored cell; and that tail's side, or 0."""
    ys, codes = ys.copy(), np.zeros(ys.shape, np.int8) if codes is None else codes.copy()
    for c, each in enumerate(noise):
        y, code, counts = ys[..., c], codes[..., c], each.family.counts
        for side, limit in ((-1, each.lower_limit), (1, each.upper_limit)):
            if limit is not None:
                beyond = (code == 0) & ((side * y > side * limit) | ((y == limit) & (not counts)))
                y[beyond], code[beyond] = limit, side
        if counts:
            y[:] = np.select([code == 0, (code == -1) | (code == 2)], [y, np.ceil(y) - 1], y // 1)
    return ys, np.sign(codes)
