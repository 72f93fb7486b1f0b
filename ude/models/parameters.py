"""The mark that makes a value an unknown of a fit."""

from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from ude.core.errors import InputError

Prior = tuple[Literal["normal", "lognormal"], float, float]


class Parameter(eqx.Module):
    """An unknown for `ude.fit` to estimate. While it is fitted, the model sees a plain array.

    Args:
        guess: A number or an array. Its size sets the scale of the search.
        min, max: Bounds, which the estimate may reach.
        per: "id" gives each trajectory its own value.
        pool: Draws the trajectories' own values from one population, whose centre and spread are
            estimated too: log-normal if the bounds fix the sign, otherwise normal.
        correlated: Pools it, and estimates its correlations with the others that are so marked.
        prior: `("normal", mean, sd)` or `("lognormal", median, sd of the log)`.
        name: The name in results. The default is the parameter's place in the model.
    """

    value: Float[np.ndarray, "..."]
    min: float | None = eqx.field(static=True)
    max: float | None = eqx.field(static=True)
    per: Literal["id"] | None = eqx.field(static=True)
    pool: bool = eqx.field(static=True)
    correlated: bool = eqx.field(static=True)
    prior: Prior | None = eqx.field(static=True)
    name: str | None = eqx.field(static=True)

    def __init__(
        self,
        guess: ArrayLike,
        *,
        min: float | None = None,
        max: float | None = None,
        per: Literal["id"] | None = None,
        pool: bool = False,
        correlated: bool = False,
        prior: Prior | None = None,
        name: str | None = None,
    ) -> None:
        who = f'The parameter "{name}"' if name else "A Parameter"
        try:
            self.value = np.array(guess, dtype=np.float64)
        except (TypeError, ValueError):
            raise InputError(f"{who} has the guess {guess!r}. Give a number or an array.") from None
        self.min = None if min is None or min == -np.inf else float(min)
        self.max = None if max is None or max == np.inf else float(max)
        low, high = self.bounds
        if not np.isfinite(self.value).all():
            raise InputError(f"{who} has the guess {guess}. Give a finite one.")
        if not low < high:
            raise InputError(
                f"{who} has min {min} and max {max}. Make min the smaller, or fix the value by "
                "writing it as a plain number."
            )
        if (self.value < low).any() or (self.value > high).any():
            raise InputError(f"{who} has the guess {guess}, outside its bounds [{low}, {high}].")
        if per not in (None, "id"):
            raise InputError(f'{who} has per={per!r}. Use "id" for one value a trajectory.')
        self.pool, self.correlated = bool(pool or correlated), bool(correlated)
        self.per = "id" if self.pool else per
        self.prior = None if prior is None else _checked(prior, low, who)
        self.name = name

    @property
    def bounds(self) -> tuple[float, float]:
        return (
            -np.inf if self.min is None else self.min,
            np.inf if self.max is None else self.max,
        )


def _checked(prior: Any, low: float, who: str) -> Prior:
    try:
        kind, centre, sd = prior
        centre, sd = float(centre), float(sd)
    except (TypeError, ValueError):
        kind, centre, sd = None, 0.0, 0.0
    if kind not in ("normal", "lognormal") or not (0 < sd < np.inf and np.isfinite(centre)):
        raise InputError(
            f'{who} has the prior {prior!r}. Give ("normal", mean, sd) or '
            '("lognormal", median, sd of the log), with sd above 0.'
        )
    if kind == "lognormal" and (centre <= 0 or low < 0):
        raise InputError(f"{who} has a lognormal prior, which needs min 0 and a median above 0.")
    return kind, centre, sd


def is_parameter(leaf: Any) -> bool:
    return isinstance(leaf, Parameter)


def unwrap(tree: PyTree) -> PyTree:
    """Replace every `Parameter` by its value."""
    return jax.tree.map(lambda x: x.value if is_parameter(x) else x, tree, is_leaf=is_parameter)
