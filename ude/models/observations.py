"""How a column of the data is drawn around the model's value."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from ude.core.errors import InputError
from ude.models.source import listing, suggestion

ARGUMENTS = {
    "normal": ("sd",),
    "lognormal": ("sd",),
    "student_t": ("sd", "df"),
    "poisson": (),
    "negative_binomial": ("size",),
    "binomial": ("trials",),
}
"""What each distribution takes, beside the value."""
NOISE_KEYS = ("sd", "size", "df", "trials")


class Observation(eqx.Module):
    """A column's observation model. `observe` returns one in place of the column's plain value.

    Args:
        value: The mean; the median of a lognormal; the probability of a binomial.
        total: In place of `value`, a running total. What it has gained since the row before, or
            the start, is the value.
        distribution: "normal", "lognormal", "student_t", "poisson", "negative_binomial" or
            "binomial". The default is that of the fit's loss.
        sd: Of the log for a lognormal, and the scale of Student's t. By default it is estimated.
        size: The negative binomial's variance is `value + value**2 / size`. By default estimated.
        df: Student's degrees of freedom, by default 4.
        trials: Of a binomial.
        lower_limit, upper_limit: Numbers. An observation beyond one is censored there.
    """

    value: Any
    sd: Any
    size: Any
    df: Any
    trials: Any
    is_total: bool = eqx.field(static=True)
    distribution: str | None = eqx.field(static=True)
    lower_limit: float | None = eqx.field(static=True)
    upper_limit: float | None = eqx.field(static=True)

    def __init__(
        self,
        value: Any = None,
        *,
        total: Any = None,
        distribution: str | None = None,
        sd: Any = None,
        size: Any = None,
        df: Any = None,
        trials: Any = None,
        lower_limit: float | None = None,
        upper_limit: float | None = None,
    ) -> None:
        if (value is None) == (total is None):
            raise InputError("An Observation needs either a value or a total.")
        self.value, self.is_total = total if value is None else value, value is None
        self.sd, self.size, self.df, self.trials = sd, size, df, trials
        if distribution is not None and distribution not in ARGUMENTS:
            fix = suggestion(str(distribution), ARGUMENTS, "Choices")
            raise InputError(f'"{distribution}" is not a distribution. {fix}')
        takes = ARGUMENTS[distribution or "normal"]
        for name in NOISE_KEYS:
            given = getattr(self, name)
            if given is not None and name not in takes:
                owners = [kind for kind, names in ARGUMENTS.items() if name in names]
                raise InputError(f"`{name}` belongs to the distribution {listing(owners)}.")
            if isinstance(given, int | float) and not 0 < given < np.inf:
                raise InputError(f"`{name}` must be above 0, not {given}.")
        if distribution == "binomial" and (trials is None or self.is_total):
            raise InputError("A binomial needs `trials`, and a probability as its value.")
        limits = [x for x in (lower_limit, upper_limit) if x is not None]
        if not all(isinstance(x, int | float | np.number) for x in limits):
            raise InputError("A limit is a plain number. If it varies, write cells such as <0.1.")
        if len(limits) == 2 and not limits[0] < limits[1]:
            raise InputError("`lower_limit` must be below `upper_limit`.")
        self.distribution = distribution
        self.lower_limit = None if lower_limit is None else float(lower_limit)
        self.upper_limit = None if upper_limit is None else float(upper_limit)

    @property
    def is_plain(self) -> bool:
        """Whether it says nothing about the noise."""
        given = self.distribution, self.sd, self.lower_limit, self.upper_limit
        return all(each is None for each in given)

    @property
    def expected(self) -> Any:
        """In the column's units."""
        return self.value if self.trials is None else self.value * self.trials


def is_observation(node: Any) -> bool:
    return isinstance(node, Observation)


def expected(observed: Any) -> list[Any]:
    """The plain values of what an `observe` returns."""
    leaves = jax.tree.leaves(observed, is_leaf=is_observation)
    return [leaf.expected if is_observation(leaf) else leaf for leaf in leaves]
