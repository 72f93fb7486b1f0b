"""Searches the linearised model for the terms of one output, a term at a time."""

import collections
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ude.analysis.discovery.formulas import Factor, Formula, Term, formula_of, joined
from ude.analysis.discovery.library import Entry
from ude.analysis.discovery.screen import Scored, Screen, orthonormal

MARGIN = 20.0
"""How far behind the best a formula may score and still be worth a refit."""
_COLUMNS = 8000
_WIDTH = 6  # The formulas of each length that are extended,
_PLAIN_WIDTH = 12  # and the further ones without inner constants, which cost little.
_TRIES = 24


class _Table(NamedTuple):
    """The effects of many terms, each at a grid of its constants."""

    entries: list[Entry]
    starts: np.ndarray
    """Each entry's first column."""
    constants: list[np.ndarray]
    """Each entry's grid, for its last factor."""
    effects: np.ndarray
    """`(columns, rows)`, each of length one or zero."""
    overlap: np.ndarray
    """Of each column with the next, or NaN if that is not its neighbour on a grid."""
    penalties: np.ndarray


class Beam:
    def __init__(self, screen: Screen, target: tuple[int, int]) -> None:
        self.screen, self.target, self.library = screen, target, screen.libraries[target[0]]
        self._grids: dict[Factor, tuple[np.ndarray, np.ndarray]] = {}
        self.table = self._table(self.library.entries, {})

    def search(self, others: Formula, seeds: Sequence[Formula] = ()) -> list[Scored]:
        """Formulas that add terms for this output to `others`, best first."""
        screen, found = self.screen, {}

        def keep(formula: Formula, bar: float = np.inf) -> None:
            fits = self.library.has_room_for(formula.terms)
            if fits and (scored := screen.fit(formula, bar)) is not None:
                found[formula.terms] = scored

        def level(count: int) -> list[Scored]:
            same = [s for s in found.values() if len(s.formula.terms) == len(others.terms) + count]
            return sorted(same, key=_score)

        for seed in (others, *seeds):
            for formula in (seed, *self._shorter(seed)):
                keep(formula)
        for count in range(self.library.most_terms):
            best, ranked = min(map(_score, found.values()), default=np.inf), level(count)
            plain = [s for s in ranked[_WIDTH:] if not any(map(len, s.formula.inner.values()))]
            parents = ranked[:_WIDTH] + plain[:_PLAIN_WIDTH]
            offers = [offer for parent in parents for offer in self._offers(parent, self.table)]
            self._try(offers, keep, lambda count=count: level(count + 1))
            for scored in level(count + 1)[:2]:
                self._try(list(self._products(scored)), keep, lambda c=count: level(c + 1), 4)
            for scored in level(count + 1)[:3]:
                for formula in self._shorter(scored.formula):
                    keep(formula)
            now = min(map(_score, level(count + 1)), default=np.inf)
            if now > best + 0.25 * MARGIN:
                break
        return sorted(found.values(), key=_score)

    def _try(self, offers: list[tuple], keep: object, level: object, most: int = _TRIES) -> None:
        """Fits the most promising offers, with room for each family of shapes."""
        assert callable(keep) and callable(level)
        offers.sort(key=lambda offer: offer[0])
        taken, bar = collections.Counter(), np.inf
        for guess, parent, table, number, column in offers:
            entry = table.entries[number]
            shape = self.library.shapes[entry.factors[-1].shape] if entry.factors else None
            kind = shape.text if shape and shape.kinds else ""
            if taken[kind] >= (max(most // 8, 1) if kind else most):
                continue
            if kind and taken.total() - taken[""] >= most:
                continue
            if not kind and guess > bar and taken[kind] >= most // 3:
                continue
            inner = {f: parent.inner.get(f, np.zeros(0)) for f in entry.factors}
            if entry.factors:
                inner[entry.factors[-1]] = table.constants[number][column]
            term = formula_of([Term(*self.target, entry.powers, entry.factors)], inner)
            before = len(self.screen.scored)
            for formula in joined(parent.keeping(parent.terms), term):
                keep(formula, bar)
            taken[kind] += len(self.screen.scored) > before
            if taken.total() % 4 == 1:
                bar = min(map(_score, level()), default=np.inf) + MARGIN  # pyright: ignore

    def _shorter(self, formula: Formula) -> Iterator[Formula]:
        for term in formula.terms:
            if term.target == self.target:
                yield formula.keeping([t for t in formula.terms if t != term])

    def _products(self, scored: Scored) -> Iterator[tuple]:
        """Offers in which a term with one factor gains a second."""
        formula = scored.formula
        for term in formula.terms:
            if term.target != self.target or len(term.factors) != 1 or self.library.inputs < 2:
                continue
            rest = self.screen.fit(formula.keeping([t for t in formula.terms if t != term]))
            entries = []
            for factor in self.library.factors:
                # The new factor may take the place of a power of its input.
                lower = tuple(p and p - (i == factor.inputs[0]) for i, p in enumerate(term.powers))
                for powers in {term.powers, lower}:
                    if self.library.allows(powers, both := (*term.factors, factor)):
                        entries.append(Entry(self.library.length(powers, both), powers, both))
            if rest is not None and entries:
                rest = rest._replace(
                    formula=rest.formula._replace(inner=formula.inner | rest.formula.inner)
                )
                yield from self._offers(rest, self._table(sorted(entries), formula.inner))

    def _grid(self, factor: Factor) -> tuple[np.ndarray, np.ndarray]:
        if factor not in self._grids:
            x = self.screen.inputs[factor.network]
            shape = self.library.shapes[factor.shape]
            grid = shape.grid([x[i] for i in factor.inputs])
            values = self.screen.factor(factor, grid).reshape(-1, x.shape[1])
            if (
                shape.family == "sign"
                and not shape.kinds
                and np.ptp(np.sign(x[factor.inputs[0]])) < 2
            ):
                values = values * np.nan  # of an input with one sign, it is a plain power
            self._grids[factor] = grid, values
        return self._grids[factor]

    def _table(self, entries: Sequence[Entry], inner: dict[Factor, np.ndarray]) -> _Table:
        screen, (network, output) = self.screen, self.target
        kept, blocks, constants, ends, penalties, total = [], [], [], [], [], 0
        for entry in entries:
            values, grid = screen.monomial(network, entry.powers)[None], np.zeros((1, 1, 0))
            for factor in entry.factors[:-1]:
                held = inner.get(factor, ())
                values = values * (
                    screen.factor(factor, held) if len(held) else self._grid(factor)[1]
                )
            if entry.factors:
                grid, last = self._grid(entry.factors[-1])
                values = values * last
            if np.isfinite(values[:, ::7]).all(axis=1).any():
                kept.append(entry)
                blocks.append(values)
                constants.append(grid.reshape(len(values), -1))
                ends += range(total + grid.shape[1] - 1, total + len(values), grid.shape[1])
                penalties.append(2 * entry.length + (1 + grid.shape[2]) * screen.criterion.charge)
                if (total := total + len(values)) > _COLUMNS:
                    break
        values = np.vstack(blocks) if blocks else np.zeros((0, screen.inputs[network].shape[1]))
        values[~np.isfinite(values).all(axis=1)] = 0
        effects = values @ screen.response.gains[network][output].T
        lengths = np.linalg.norm(effects, axis=1)
        # What an estimated parameter can imitate exactly is no new term.
        whole = np.sqrt((values * values) @ screen.response.sizes[network][output] ** 2)
        effects = np.nan_to_num(
            effects / np.where(lengths > 1e-7 * whole, lengths, np.inf)[:, None]
        )
        overlap = np.einsum("cr,cr->c", effects, np.roll(effects, -1, axis=0))
        overlap[ends] = np.nan
        starts = np.cumsum([0, *map(len, blocks)])[:-1]
        return _Table(kept, starts, constants, effects, overlap, np.array(penalties))

    def _offers(self, parent: Scored, table: _Table) -> list[tuple]:
        """The entries that would help most. Between two points of a grid, the best mix counts."""
        if not table.entries:
            return []
        criterion, basis = self.screen.criterion, orthonormal(parent.span)
        residual = parent.residual - basis @ (basis.T @ parent.residual)
        products = table.effects @ np.c_[basis, residual]
        along, dot = products[:, :-1], products[:, -1]
        size = 1 - np.einsum("ck,ck->c", along, along)
        gain = np.where(size > 1e-10, dot * dot / size, 0.0)
        cross = table.overlap - np.einsum("ck,ck->c", along, np.roll(along, -1, axis=0))
        next_dot, next_size = np.roll(dot, -1), np.roll(size, -1)
        first, second = dot * next_size - next_dot * cross, next_dot * size - dot * cross
        area = size * next_size - cross * cross
        between = (first * second > 0) & (area > 1e-12)
        mixed = np.where(between, (first * dot + second * next_dot) / area, 0.0)
        later = np.abs(second) > np.abs(first)
        gain = np.maximum(gain, np.maximum(mixed * ~later, np.roll(mixed * later, 1)))
        best = np.maximum.reduceat(gain, table.starts)
        left = (
            np.maximum(residual @ residual - best, 0) + self.screen.response.rest + criterion.floor
        )
        guesses = criterion.points / criterion.repeats * np.log(left / criterion.points)
        guesses += table.penalties + criterion.penalty(parent.formula)
        plain = np.array([not grid.size for grid in table.constants])
        offers = []
        for chosen in (np.flatnonzero(plain & (best > 0)), np.flatnonzero(~plain & (best > 0))):
            for i in chosen[np.argsort(guesses[chosen])[: 2 * _TRIES]]:
                column = gain[table.starts[i] :][: len(table.constants[i])].argmax()
                offers.append((guesses[i], parent.formula, table, i, column))
        return offers


def _score(scored: Scored) -> float:
    return scored.score


def combine(screen: Screen, lists: Sequence[Sequence[Scored]]) -> list[Scored]:
    """Formulas for all the outputs, from the best that were found for each."""
    partial = [(0.0, formula_of([], {}))]
    for ranked in lists:
        sums = [
            (total + scored.score - ranked[0].score, formula)
            for total, first in partial
            for scored in varied(ranked, 6)
            for formula in joined(first, scored.formula)
        ]
        sums = [s for s in sums if all(each.has_room_for(s[1].terms) for each in screen.libraries)]
        partial = heapq.nsmallest(30, sums, key=lambda pair: pair[0])
        partial += heapq.nsmallest(10, sums, key=lambda pair: (len(pair[1].terms), pair[0]))
    found = (screen.fit(formula) for _, formula in partial)
    return sorted({s.formula.terms: s for s in found if s}.values(), key=_score)


def varied(ranked: Sequence[Scored], count: int) -> list[Scored]:
    """The best, and the two best of each smaller size: the linearisation's errors favour size."""
    sizes, chosen = collections.Counter(), list(ranked[:count])
    for scored in ranked:
        size = len(scored.formula.constants)
        sizes[size] += 1
        shorter = size < len(ranked[0].formula.constants) + (not size)
        if shorter and sizes[size] <= 2 and not any(scored is s for s in chosen):
            chosen.append(scored)
    return chosen
