"""What a candidate is: terms for each output of each network, and their constants."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ude.analysis.discovery.shapes import ADDITIVE, Shape


class Factor(NamedTuple):
    """A shape of some of a network's inputs. Equal factors share their constants."""

    network: int
    shape: int
    inputs: tuple[int, ...]
    copy: int = 0


class Term(NamedTuple):
    """A coefficient, times powers of the inputs, times up to two factors."""

    network: int
    output: int
    powers: tuple[int, ...]
    factors: tuple[Factor, ...] = ()

    @property
    def target(self) -> tuple[int, int]:
        return self.network, self.output


Form = tuple[Term, ...]
"""In sorted order."""


class Formula(NamedTuple):
    terms: Form
    coefficients: np.ndarray
    inner: dict[Factor, np.ndarray]
    """The constants of each of `factors_of(terms)`, in that order."""

    @property
    def constants(self) -> np.ndarray:
        return np.concatenate([self.coefficients, *self.inner.values()])

    def with_constants(self, values: np.ndarray) -> "Formula":
        inner, start = {}, len(self.terms)
        for factor, old in self.inner.items():
            inner[factor], start = values[start : start + len(old)], start + len(old)
        return Formula(self.terms, values[: len(self.terms)], inner)

    def keeping(self, terms: Sequence[Term]) -> "Formula":
        return formula_of(terms, self.inner)

    def additive(self, shapes: Sequence[Sequence[Shape]]) -> np.ndarray:
        """Which constants move by sums. The others move by ratios."""
        kinds = [kind for f in self.inner for kind in shapes[f.network][f.shape].kinds]
        return np.array([True] * len(self.terms) + [kind in ADDITIVE for kind in kinds], bool)


def moved(values: np.ndarray, step: np.ndarray, additive: np.ndarray) -> np.ndarray:
    """`values + step`, to first order."""
    ratio = np.clip(step / np.where(additive, 1.0, values), -2, 2)
    return np.where(additive, values + step, values * np.exp(ratio))


def factors_of(terms: Sequence[Term]) -> list[Factor]:
    return list(dict.fromkeys(factor for term in terms for factor in term.factors))


def formula_of(terms: Sequence[Term], inner: dict[Factor, np.ndarray]) -> Formula:
    """With coefficients of zero."""
    terms, copies, names = sorted(terms), {}, {}
    for factor in factors_of(terms):
        same = copies.setdefault(factor[:3], [])
        names[factor] = factor._replace(copy=len(same))
        same.append(factor)
    terms = sorted(t._replace(factors=tuple(sorted(names[f] for f in t.factors))) for t in terms)
    values = {new: inner[old] for old, new in names.items()}
    return Formula(tuple(terms), np.zeros(len(terms)), {f: values[f] for f in factors_of(terms)})


def joined(first: Formula, second: Formula) -> Iterator[Formula]:
    """The sum. Where both have one factor, once with its constants shared and once apart."""
    if set(first.terms).isdisjoint(second.terms):
        yield formula_of([*first.terms, *second.terms], second.inner | first.inner)
    clashes = [f for f, values in second.inner.items() if f in first.inner and len(values)]
    if clashes:
        names = {f: f._replace(copy=f.copy + 100 * (f in clashes)) for f in second.inner}
        terms = [t._replace(factors=tuple(names[f] for f in t.factors)) for t in second.terms]
        inner = {names[f]: values for f, values in second.inner.items()}
        if set(first.terms).isdisjoint(terms):
            yield formula_of([*first.terms, *terms], first.inner | inner)


EMPTY = formula_of([], {})


def powers_length(powers: Sequence[int]) -> float:
    """Minus the log of the prior: a coin decides on each further input, and a die on which."""
    degree = sum(powers)
    orders = math.factorial(degree) / math.prod(map(math.factorial, powers))
    return (degree + 1) * math.log(2) + degree * math.log(len(powers)) - math.log(orders)
