"""The information criterion by which formulas are ranked. Lower is better."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ude.analysis.discovery.formulas import Formula
from ude.analysis.discovery.library import Library, form_length


class Criterion(NamedTuple):
    """An extended BIC: minus twice the log of the likelihood, the constants' and the form's prior.

    BIC charges log(n) for a constant, as if its prior were as wide as the error that one
    observation leaves. Precise data makes that absurdly narrow. So the charge is log(g), where g is
    the chi-square that the formulas explain, if that is more than n: Zellner's prior, as wide as
    the effect that is to be explained.
    """

    libraries: Sequence[Library]
    points: int
    spare: int
    """The points, less the unknowns that every formula has beside it."""
    repeats: float
    """How many successive residuals count as one."""
    floor: float
    """A sum of squares that the solver's own error could cause."""
    g: float

    def misfit(self, squares: Any) -> Any:
        return self.spare / self.repeats * np.log((squares + self.floor) / self.points)

    @property
    def charge(self) -> float:
        return math.log(max(self.g, self.points / self.repeats, 2))

    def penalty(self, formula: Formula) -> float:
        constants = len(formula.terms) + sum(map(len, formula.inner.values()))
        return constants * self.charge + 2 * form_length(formula.terms, self.libraries)

    def __call__(self, formula: Formula, squares: float) -> float:
        return self.misfit(squares) + self.penalty(formula)
