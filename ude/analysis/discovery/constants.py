"""How much a formula's constants matter along the data."""

from collections.abc import Sequence

import numpy as np

from ude.analysis.discovery.formulas import Formula
from ude.analysis.discovery.library import Library, values_of

_IDLE = 1e-4  # Of a term's values.
_ROUNDED = 5e-3  # Of an output's values.


def _outputs(
    formula: Formula, libraries: Sequence[Library], inputs: Sequence[np.ndarray]
) -> list[np.ndarray]:
    return [
        row for pair in zip(libraries, inputs, strict=True) for row in values_of(formula, *pair)
    ]


def has_idle_constant(
    formula: Formula, libraries: Sequence[Library], inputs: Sequence[np.ndarray]
) -> bool:
    """Whether a factor's constant has run off so far that the formula is really a simpler one.

    Doubling it then changes nothing that the coefficients cannot make up for.
    """
    count, constants = len(formula.terms), formula.constants

    def terms(values: np.ndarray) -> np.ndarray:
        alone = (
            formula.with_constants(np.r_[row, values[count:]]) for row in np.diag(values[:count])
        )
        return np.array([np.hstack(_outputs(each, libraries, inputs)) for each in alone]).T

    for place in np.flatnonzero(~formula.additive([library.shapes for library in libraries])):
        old, new = terms(constants), terms(constants * (1 + (np.arange(len(constants)) == place)))
        shares = (old * new).sum(axis=0) / np.maximum((new * new).sum(axis=0), 1e-300)
        if (np.abs(old - shares * new).max(axis=0) <= _IDLE * np.abs(old).max(axis=0)).all():
            return True
    return False


def digits_needed(
    formula: Formula, libraries: Sequence[Library], inputs: Sequence[np.ndarray]
) -> int:
    """Four, or more where rounding would change the formula, as in a sine of a calendar year."""
    exact = _outputs(formula, libraries, inputs)
    for digits in range(4, 15):
        rounded = np.array([float(f"{value:.{digits}g}") for value in formula.constants])
        pairs = zip(
            exact, _outputs(formula.with_constants(rounded), libraries, inputs), strict=True
        )
        if not any(
            (np.abs(a - b) > _ROUNDED * np.nanmax(np.abs(a), initial=0)).any() for a, b in pairs
        ):
            return digits
    return 15
