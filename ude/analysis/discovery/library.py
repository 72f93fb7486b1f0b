"""The terms that each network's formulas are built from, a user's own among them."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ude.analysis.discovery.formulas import Factor, Form, Formula, factors_of, powers_length
from ude.analysis.discovery.shapes import OWN, Shape, quoted, renamed
from ude.analysis.discovery.survey import Role
from ude.fitting.problem.network_scaling import FOR_A_WRONG_SIGN
from ude.models.graph import GraphBuilder
from ude.models.source import Place, listing
from ude.models.syntax import Expression, parse

MOST_DEGREE = 5
_BESIDE = 2  # The highest degree beside a factor.
_COIN = math.log(2)


class LibraryEntry(NamedTuple):
    length: float
    powers: tuple[int, ...]
    factors: tuple[Factor, ...]


class Library:
    """For one network."""

    def __init__(
        self,
        network: int,
        role: Role,
        shapes: Sequence[Shape],
        polynomial: bool,
        most_terms: int | None,
    ) -> None:
        self.network, self.role = network, role
        self.inputs, self.outputs = len(role.inputs), role.outputs
        self.shapes = tuple(s for s in shapes if len(s.inputs) <= self.inputs)
        self.polynomial = polynomial
        self.most_terms = 4 if most_terms is None else most_terms
        self.room = self.most_terms * self.outputs
        """How many terms all the outputs may have together."""
        if most_terms is None:
            self.room = min(self.room, 2 + 3 * self.outputs)
        self.factor_room = min(2 + self.outputs, 6) if self.shapes else 0

    @functools.cached_property
    def factors(self) -> dict[Factor, float]:
        """Each factor's length: dice choose its family, its shape and its inputs.

        The user's own terms together are as likely as all the others.
        """
        sizes = collections.Counter(shape.family for shape in self.shapes)
        given = len(sizes.keys() - {OWN})
        found = {}
        for number, shape in enumerate(self.shapes):
            choices = list(itertools.permutations(range(self.inputs), len(shape.inputs)))
            if "(u - v)" in shape.text:
                choices = [inputs for inputs in choices if inputs[0] < inputs[1]]
            choices = choices if shape.bound is None else [shape.bound]
            odds = (1 if shape.family == OWN else given) * (2 if given and OWN in sizes else 1)
            length = math.log(odds * sizes[shape.family] * len(choices))
            found |= {Factor(self.network, number, inputs): length for inputs in choices}
        return found

    def length(self, powers: Sequence[int], factors: Sequence[Factor]) -> float:
        """Minus the log of a term's prior. A coin decides on each further factor."""
        each = sum(self.factors[factor._replace(copy=0)] + _COIN for factor in factors)
        return powers_length(powers) + _COIN + each

    def allows(self, powers: Sequence[int], factors: Sequence[Factor]) -> bool:
        if max(powers) > MOST_DEGREE or (not self.polynomial and (any(powers) or not factors)):
            return False
        if self.role.zero_at_zero and not any(powers) and not any(map(self._vanishes, factors)):
            return False
        # Two shapes of the same inputs mostly make a third in disguise.
        twice = len(factors) == 2 and factors[0].inputs == factors[1].inputs
        if twice and {self.shapes[f.shape].text for f in factors} != {"sin(u)", "cos(u)"}:
            return False
        if any(powers) and any(self.shapes[f.shape].family == OWN for f in factors):
            return False
        return not any(self.shapes[f.shape].alone and powers[f.inputs[0]] for f in factors)

    def _vanishes(self, factor: Factor) -> bool:
        shape = self.shapes[factor.shape]
        return not abs(shape(np.zeros(len(shape.inputs)), np.full(len(shape.kinds), 1.3))) > 0

    @functools.cached_property
    def entries(self) -> list[LibraryEntry]:
        """Single terms, the likeliest first. A search makes further products as it goes."""
        plain = [f for f in self.factors if not self.shapes[f.shape].kinds]
        beside = list(_powers(self.inputs, _BESIDE, 200))
        pairs = itertools.islice(itertools.combinations(plain, 2), 3000)
        found = [(powers, ()) for powers in _powers(self.inputs, MOST_DEGREE, 3000)]
        found += [
            (powers, (f,))
            for powers in beside[: 1 + 20_000 // (len(self.factors) + 1)]
            for f in self.factors
        ]
        found += [(beside[0], pair) for pair in pairs]
        return sorted(
            LibraryEntry(self.length(*each), *each) for each in found if self.allows(*each)
        )

    def has_room_for(self, terms: Form) -> bool:
        own = [term for term in terms if term.network == self.network]
        each = collections.Counter(term.output for term in own)
        fits = len(own) <= self.room and len(factors_of(own)) <= self.factor_room
        return fits and max(each.values(), default=0) <= self.most_terms

    def factor(self, factor: Factor, constants: Sequence[np.ndarray], x: np.ndarray) -> np.ndarray:
        return self.shapes[factor.shape]([x[i] for i in factor.inputs], constants)


def _powers(inputs: int, degree: int, most: int) -> Iterator[tuple[int, ...]]:
    """Whole degrees, for as long as their number stays within `most`."""
    for d in range(degree + 1):
        if d > 1 and math.comb(inputs + d, d) > most:
            return
        for chosen in itertools.combinations_with_replacement(range(inputs), d):
            yield tuple(chosen.count(i) for i in range(inputs))


def monomial(powers: Sequence[int], x: np.ndarray) -> np.ndarray:
    """`x` has one row for each input."""
    return math.prod((x[i] ** p for i, p in enumerate(powers) if p), start=np.ones(x.shape[1]))


def off_zero(x: np.ndarray) -> np.ndarray:
    """Noise takes a positive input a little below zero, which must not rule out its root."""
    known = np.nan_to_num(x)
    top = known.max(axis=1, keepdims=True, initial=0)
    positive = known.min(axis=1, keepdims=True, initial=0) >= -0.02 * top
    return np.where(positive & (x <= 0), 1e-30 * top, x)


def values_of(formula: Formula, library: Library, x: np.ndarray) -> np.ndarray:
    x, values = off_zero(x), np.zeros((library.outputs, x.shape[1]))
    for term, coefficient in zip(formula.terms, formula.coefficients, strict=True):
        if term.network == library.network:
            factors = [library.factor(f, list(formula.inner[f]), x) for f in term.factors]
            values[term.output] += coefficient * np.prod([monomial(term.powers, x), *factors], 0)
    return values


def form_length(terms: Form, libraries: Sequence[Library]) -> float:
    """Minus the log of a form's prior, less that of no term at all.

    A coin decides on each further term. What leaves one state often enters another, so a second
    coin decides whether a term repeats one of an earlier output.
    """
    total = 0.0
    for term in terms:
        earlier = {t[2:] for t in terms if t.network == term.network and t.output < term.output}
        chance = math.exp(-libraries[term.network].length(term.powers, term.factors))
        if earlier:
            chance = (chance + (term[2:] in earlier) / len(earlier)) / 2
        total += _COIN - math.log(chance)
    # The order of an output's terms does not matter.
    counts = collections.Counter(term.target for term in terms)
    return total - sum(math.lgamma(count + 1) for count in counts.values())


_MOST_CONSTANTS = 4


def own_shapes(
    texts: Sequence[str], inputs: Sequence[Sequence[str]], taken: Collection[str]
) -> list[list[Shape]]:
    """For each network, the terms that are functions of its `inputs`.

    Any other name is a constant to estimate, unless it is `taken` by the model.
    """
    shapes: list[list[Shape]] = [[] for _ in inputs]
    every = dict.fromkeys(name for names in inputs for name in names)
    for text in dict.fromkeys(texts):
        term = parse(text, Place("terms", text=text), "the term")
        GraphBuilder(dict.fromkeys(term.names, "parameter"), {}, {}).add(term)
        names = [name for name in term.names if name != "pi"]
        fix = f"Write it with the inputs of one network: {listing(map(quoted, every))}."
        used, constants = [n for n in names if n in every], [n for n in names if n not in every]
        for step in term.steps:
            if step.kind == "name" and step.value in constants and step.value in (*taken, "t"):
                cause = (
                    f'uses "{step.value}", a name in the model that is not an input of a network.'
                )
                raise term.error(cause, step.start, step.end, f"{fix} Give constants new names.")
        fitting = [k for k, each in enumerate(inputs) if used and set(used) <= set(each)]
        if not fitting:
            cause = "mixes the inputs of several networks." if used else "uses no input."
            raise term.error(cause, 0, len(text), fix)
        shape = _without_coefficient(term, used, constants)
        if len(shape.constants) > _MOST_CONSTANTS:
            cause = f"has {len(shape.constants)} constants ({listing(shape.constants)})."
            raise term.error(cause, 0, len(text), f"Put numbers for all but {_MOST_CONSTANTS}.")
        for k in fitting:
            bound = tuple(list(inputs[k]).index(name) for name in used)
            shapes[k].append(
                Shape(shape.text, OWN, shape.inputs, shape.constants, shape.kinds, bound=bound)
            )
    return shapes


def _without_coefficient(term: Expression, inputs: list[str], constants: list[str]) -> Shape:
    """Every term gets a coefficient, so a constant that only multiplies it is dropped."""

    def shape(text: str, names: Sequence[str]) -> Shape:
        # The graph's time is no input, so an input that is called t needs another name.
        aliases = {name: f"{name} " for name in inputs}
        text = renamed(text, {name: f"`{alias}`" for name, alias in aliases.items()})
        return Shape(text, OWN, tuple(aliases.values()), tuple(names), ("any",) * len(names))

    last = term.steps[-1]
    product = last.kind in ("name", "call") or last.value in ("*", "/", "^")
    text = term.text.strip() if product else f"({term.text.strip()})"
    rng = np.random.default_rng(0)
    x, values = (rng.uniform(0.1, 2, (len(each), 64)) for each in (inputs, constants))
    for name in list(constants):
        doubled = values * np.where(np.array(constants) == name, 2, 1)[:, None]
        before, after = (shape(text, constants)(x, each) for each in (values, doubled))
        ratios = (after / before)[np.isfinite(after / before)]
        if len(ratios) > 1 and np.allclose(ratios, ratios[0], rtol=1e-9, atol=0):
            text = re.sub(r"^1\s*\*(?!\*)\s*", "", renamed(text, {name: "1"}))
            values, constants = (
                values[np.array(constants) != name],
                [c for c in constants if c != name],
            )
    return shape(text, constants)


class Criterion(NamedTuple):
    """An extended BIC: minus twice the log of the likelihood, the constants' and the form's prior.

    BIC charges log(n) for a constant, as if its prior were as wide as the error that one
    observation leaves. Precise data makes that absurdly narrow. So the charge is log(g), where g is
    the chi-square that the formulas explain, if that is more than n: Zellner's prior, as wide as
    the effect that is to be explained. Errors below 100 times `rtol` count for nothing.

    The prior on a form is that of tossing a coin for each further term, power and factor, and a die
    for each choice of input, family and shape. One more coin favours a term that repeats in another
    output, and the user's terms together weigh as much as all built-in factors. "No term" gets
    further odds of 20 to 1, and a formula that drains a positive state at zero has those
    against it.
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
        """Of a formula that was refitted, whose constants have their signs."""
        drains = any(
            test.drains(values_of(formula, library, test.inputs.T).T)
            for library in self.libraries
            if (test := library.role.emptied)
        )
        return self.misfit(squares) + self.penalty(formula) + 2 * FOR_A_WRONG_SIGN * drains
