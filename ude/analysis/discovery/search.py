"""Symbolic regression through the ODE: screens and refits in turn, about the best formula.

The model is linearised about the network's path, with the effects of the other unknowns projected
out. A beam search of that adds terms from a table of up to 8,000, and a shortlist is refitted
through the ODE. This repeats about the best formula until it stays the best. If the network's path
strays from the data, it begins in linked segments; a chaotic record stays in them.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from ude.analysis.discovery.beam import MARGIN, PATTERN, shortlist, varied
from ude.analysis.discovery.formulas import EMPTY, Form, Formula
from ude.analysis.discovery.library import Criterion, Library, values_of
from ude.analysis.discovery.refit import Bench, Trial, with_templates
from ude.analysis.discovery.response import Response, respond
from ude.analysis.discovery.screen import Scored, Screen
from ude.analysis.discovery.survey import Survey
from ude.analysis.discovery.template import Template
from ude.core.errors import InputError, UdeError
from ude.fitting.problem.batches import Piece, segments
from ude.fitting.problem.inverse import Problem
from ude.fitting.problem.objective import Linearisation
from ude.fitting.problem.regularisation import Setting, first_setting
from ude.fitting.stages.multiple_shooting import Shooting
from ude.fitting.stages.noise import reweighted, variances

_ROUNDS = 5
FINALISTS = 10


class Search:
    def __init__(self, survey: Survey, libraries: Sequence[Library]) -> None:
        self.survey, self.libraries, problem = survey, libraries, survey.problem
        self.physical = problem.task.layout.physical
        self.templates = [Template(library) for library in libraries]
        layout = with_templates(problem.task.layout, survey.sites, self.templates)
        self.whole = self.bench = Bench(
            problem.with_task(layout=layout), self.templates, self.physical
        )
        self.pieces: list[Piece] = []
        """The segments, for as long as the search works on any."""
        self.trials: dict[Form, Trial] = {}
        self.refits = 0
        loss, weight = problem.task.loss, survey.fit.weight
        self.by_column = loss.likelihood.noise in ("spread", "column")
        """Whether the loss leaves each column's noise open."""
        if not self.by_column:
            weight = np.full_like(weight, np.mean(weight**-2.0) ** -0.5)
        self.setting = self._setting(self.bench.problem, weight)
        self.inputs: list[np.ndarray] = []
        """Each network's inputs along the best path."""
        self.autocorrelation = 1.0
        """The least that any fit has left in its residuals."""

    def run(self) -> None:
        response, others = self.about_network()
        # No path that strays from the data is worth linearising about.
        strays = response.autocorrelation > 0.6 and response.squares > 1e-3 * self._variation()
        rows = np.array([np.isfinite(y).any(axis=1).sum() for y in self.survey.problem.data.ys])
        counts = np.minimum(rows // 6, max(100 // len(rows), 4))
        if (strays or not np.isfinite(response.squares)) and counts.max() >= 4:
            self.pieces = segments(self.survey.problem.data, np.maximum(counts, 1).tolist())
            self.bench = Bench(
                self.whole.problem.packed(self.pieces), self.templates, self.physical
            )
            self.setting = self._setting(self.bench.problem, self.setting.weight)
            response, others = self.about_network()
        self._rounds(response, others, None)
        if self.pieces and self._join():
            self._rounds(*self._about(self.best), self.best)

    def _rounds(self, response: Response, others: np.ndarray, about: Trial | None) -> None:
        for _ in range(_ROUNDS):
            none = response.rest + response.target @ response.target
            for role, x in zip(self.survey.roles, response.inputs, strict=True):
                if not x.size:
                    raise InputError(
                        f'The network "{role.name}" has no effect on the observations, so no '
                        "formula can be found for it. Remove it, or observe what it acts on."
                    )
            screen = Screen(response, self._criterion(none, response.squares))  # pyright: ignore[reportArgumentType]
            starts = []
            for scored in self._untried(screen, about):
                start = others.copy()
                start[self.bench.free] += response.moves(screen.outputs(scored.formula))
                starts.append((scored.formula, start))
            self._refit(starts, screen.criterion)
            # A linear prediction may overshoot into a start that cannot be solved.
            failed = [(f, others) for f, _ in starts if self.trials[f.terms].point.failed.any()]
            self._refit(failed[:4], screen.criterion)
            if not np.isfinite(self.best.squares(self.setting)):
                raise UdeError(
                    "No formula, and not the model without its networks, could be solved."
                )
            self._reweigh()
            monitor = self.bench.problem.monitor
            loss = self.best.squares(self.setting) / self._variation()
            monitor.report("formulas", self.refits, None, loss)
            if about is not None and self.best.formula.terms == about.formula.terms:
                break
            about = self.best
            response, others = self._about(about)
            if monitor.stopped:
                break

    def _untried(self, screen: Screen, about: Trial | None) -> list[Scored]:
        """The shortlist, without those that a refit has already done as well with."""
        chosen = shortlist(screen, None if about is None else about.formula)

        def wanted(scored: Scored) -> bool:
            old = self.trials.get(scored.formula.terms)
            if old is None:
                return True
            was = screen.criterion(old.formula, old.squares(self.setting))
            return scored.score < min(was - 3, chosen[0].score + MARGIN)

        return list(filter(wanted, chosen))

    def _refit(
        self, starts: Sequence[tuple], criterion: Criterion, tolerance: float = 0.02
    ) -> None:
        def score(trial: Trial) -> float:
            return criterion(trial.formula, trial.squares(self.setting))

        lead = min(map(score, self.trials.values()), default=np.inf)
        for trial in self.bench.refit(starts, self.setting, criterion, lead, tolerance):
            old = self.trials.get(trial.formula.terms)
            self.refits += old is None
            if old is None or score(trial) <= score(old) + 1e-6:
                self.trials[trial.formula.terms] = trial

    def _reweigh(self) -> None:
        """Each column's noise is what the best formula leaves in it."""
        objective = self.bench.objective
        for _ in range(4):
            best = self.best
            variance = variances(objective, best.point, self.unknowns(best.formula), self.by_column)
            weight = reweighted(objective, best.setting, variance).weight
            change = np.log(weight / self.setting.weight)
            if np.abs(change).max() < 0.03:
                return
            self.setting = self._setting(self.bench.problem, weight)
            criterion = self.criterion()
            self.polish(self.ranked(criterion)[: 4 if np.ptp(change) > 0.03 else 1], criterion)

    def polish(
        self, trials: Sequence[Trial], criterion: Criterion, tolerance: float = 0.02
    ) -> None:
        starts = [(t.formula, t.others) for t in trials if np.isfinite(t.squares(self.setting))]
        self._refit(starts, criterion, tolerance)

    def _join(self) -> bool:
        """Leaves the segments for whole trajectories, unless no single run can follow the data."""
        best, task = self.best, self.bench.problem.task
        if Shooting(self.bench.objective, np.array(self.pieces)).chaos(self._as_searched(best)) > 3:
            return False
        opening = np.array([piece.start == 0 for piece in self.pieces])
        kept = np.r_[np.ones(task.size, bool), np.repeat(opening, len(task.spread))][
            self.bench.others
        ]
        before = self.bench, self.setting, self.trials, self.pieces
        leaders = varied(self.ranked(self.criterion()), FINALISTS)
        starts = [(trial.formula, trial.others[kept]) for trial in leaders]
        criterion, squares = self.criterion(), best.squares(self.setting)
        self.bench, self.trials, self.pieces = self.whole, {}, []
        self.setting = self._setting(self.bench.problem, self.setting.weight)
        self._refit(starts, criterion)
        self.refits -= len(starts)
        worse = min(trial.squares(self.setting) for trial in self.trials.values()) / squares
        if not np.isfinite(worse) or (worse > 2 and self.autocorrelation < PATTERN):
            self.bench, self.setting, self.trials, self.pieces = before
            return False
        self.autocorrelation = 1.0
        self._reweigh()
        return True

    def _as_searched(self, trial: Trial) -> Linearisation:
        """`chaos` reads a cost in which the noise is a tenth of the data's spread."""
        first = first_setting(self.bench.problem.task)._replace(link=1.0)
        return dataclasses.replace(trial.point, cost=trial.squares(first) / 2)

    def about_network(self) -> tuple[Response, np.ndarray]:
        """The response about the networks' own path, and the other unknowns there."""
        survey, z = self.survey, self.survey.z
        problem = survey.problem.packed(self.pieces) if self.pieces else survey.problem
        if self.pieces:
            z = Shooting(self.bench.objective, np.array(self.pieces)).with_nodes(survey.problem, z)
        else:
            z = np.r_[z, np.zeros(problem.task.count * len(problem.task.spread))]
        others = np.r_[: self.physical, problem.task.layout.shared : len(z)]
        setting, free = self._setting(problem, self.setting.weight), others[self.bench.free]
        laws = [functools.partial(survey.outputs, k) for k in range(len(survey.sites))]
        response = respond(survey, problem.task, z, setting, laws, free)
        # A start at a noisy observation may have led the whole path astray.
        for _ in range(4):
            if not response.settled < 0.7 * response.squares < np.inf:
                break
            moved = z.copy()
            moved[free] += response.moves(response.outputs)
            closer = respond(survey, problem.task, moved, setting, laws, free)
            if not closer.squares < response.squares:
                break
            response, z = closer, moved
        return response, z[others]

    def _about(self, trial: Trial) -> tuple[Response, np.ndarray]:
        bench = self.bench
        z, free = bench.vector(trial.formula, trial.others)[0], bench.others[bench.free]
        laws = [functools.partial(values_of, trial.formula, each) for each in self.libraries]
        response = respond(self.survey, bench.problem.task, z, self.setting, laws, free)
        # The solver's own error is smooth too, and says nothing against the formula.
        misfit = 1 / (1 + self.criterion().floor / response.squares)
        self.autocorrelation = min(self.autocorrelation, response.autocorrelation * misfit)
        self.inputs = response.inputs
        return response, trial.others

    def _setting(self, problem: Problem, weight: np.ndarray) -> Setting:
        """A gap between segments costs as much as the same error in an observation."""
        link = np.exp(np.log(weight * problem.task.loss.spread).mean()) if self.pieces else 0.0
        return first_setting(problem.task)._replace(
            weight=weight, pool=self.survey.fit.pool, link=link
        )

    def _variation(self) -> float:
        """The sum of squares of the data about its means."""
        sizes = self.setting.weight * self.bench.problem.task.loss.spread
        return float(self.bench.objective.counts @ sizes**2)

    def _criterion(self, none: float, least: float) -> Criterion:
        variation, points = self._variation(), self.bench.objective.points
        floor = variation * min(100 * float(self.bench.problem.task.solver.rtol), 1e-3) ** 2
        g = points * min(none, variation) / (least + floor)
        return Criterion(
            self.libraries, points, max(points - self.unknowns(EMPTY), 1), 1.0, floor, g
        )

    def criterion(self) -> Criterion:
        squares = {form: trial.squares(self.setting) for form, trial in self.trials.items()}
        return self._criterion(squares.get((), np.inf), min(squares.values()))

    def ranked(self, criterion: Criterion) -> list[Trial]:
        return sorted(
            self.trials.values(), key=lambda t: criterion(t.formula, t.squares(self.setting))
        )

    @property
    def best(self) -> Trial:
        return self.ranked(self.criterion())[0]

    def unknowns(self, formula: Formula) -> int:
        """Linked nodes and pooled values are held by more than the data, and are not counted."""
        task = self.whole.problem.task
        pooled = np.count_nonzero(self.setting.pool.diagonal()) * task.count
        return len(formula.constants) + int(self.whole.free.sum() - pooled)
