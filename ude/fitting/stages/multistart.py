"""Multistart for the physical unknowns, from a Latin hypercube around the guesses.

Some starts first fit a growing horizon. If they do not soon agree, direct collocation and multiple
shooting add starts that a single run would not reach.
"""

from typing import NamedTuple

import numpy as np

from ude.fitting import budget
from ude.fitting.problem.inverse import Problem
from ude.fitting.problem.least_squares import Descent, Request, evaluate, local_search, minimise
from ude.fitting.problem.objective import Linearisation, Objective
from ude.fitting.problem.preparing import guess_of
from ude.fitting.problem.programs import GOOD
from ude.fitting.problem.regularisation import Setting, first_setting
from ude.fitting.stages.diagnosis import stop_on_bad_gradient
from ude.fitting.stages.direct_collocation import Collocated, collocated
from ude.fitting.stages.multiple_shooting import make_shooting
from ude.fitting.stages.starts import (
    horizons,
    informed_guess,
    measured_starts,
    observed_rows,
    scatter,
)
from ude.optim.multistart import WIDTH, LocalMinimum, Multistart, race

_SENSITIVE = 1e8  # The mean curvature at which a change of 0.1 % moves the fit by its spread.
_WORTH_WEIGHING = 10.0  # A loss in log-likelihood that the final noise model may still make up.


class SearchResult(NamedTuple):
    z: np.ndarray
    chaotic: bool
    """Whether only segments can follow the data, because the system magnifies every error."""
    others: tuple[np.ndarray, ...] = ()
    """The ends of other starts that fit about as well, best first."""


class _Contest(Multistart):
    """The starts of one search that have ended."""

    def __init__(self, problem: Problem, objective: Objective) -> None:
        super().__init__(rtol=5e-4, atol=1e-7 * objective.points)
        self.problem, self.objective = problem, objective
        self.setting = first_setting(problem.task)

    @property
    def misfit(self) -> float:
        failed, cost = self.best.rank
        return np.inf if failed else 2 * cost / self.objective.points

    @property
    def settled(self) -> bool:
        """Whether the best is a close fit that was found again, or a fair one that most found."""
        if self.best.sharpness > _SENSITIVE * self.objective.points:
            return False
        count, share = len(self.agreeing), len(self.agreeing) / len(self.ends)
        return (count >= 3 and self.misfit < GOOD) or (share >= 0.5 and self.misfit < 4 * GOOD)

    def enter(self, starts: list[tuple[np.ndarray, list[float]]]) -> None:
        """Races some starts, each with the shares of the rows that it fits first."""
        known, objective, monitor = len(self.ends), self.objective, self.problem.monitor

        def recorded(requests: list[Request]) -> list[Linearisation]:
            def fields() -> list[dict]:
                return list(map(vars, evaluate(objective, requests)))

            return [Linearisation(**each) for each in monitor.call(requests[0][0].trial, fields)]

        def work() -> list[LocalMinimum]:
            race([self._descend(*start) for start in starts], recorded, objective.width)
            return self.ends[known:]

        found = monitor.once("starts", [z for z, _ in starts], work)
        self.ends[known:] = map(LocalMinimum._make, found)

    def _descend(self, z: np.ndarray, shares: list[float]) -> Descent[None]:
        for share in shares:
            early = self.setting._replace(horizon=share)
            z = (yield from local_search(self.objective, z, early, 12, 1e-2)).point.z
        end = yield from local_search(self.objective, z, self.setting, 80, 1e-5)
        self.ends.append(LocalMinimum.of(end))
        task, monitor = self.problem.task, self.problem.monitor
        typical = task.layout.expand(self.best.z[: task.layout.head], task.count)
        monitor.reached(task, typical, self.setting)
        monitor.report("search", len(self.ends), None, self.misfit / 2)


def search(problem: Problem, final: bool = True) -> SearchResult:
    """The best shared values found, with each trajectory at the typical ones."""
    layout, rows = problem.task.layout, problem.sample(budget.SEARCH_TRAJECTORIES)
    # Initial values that each trajectory shows are its own from the outset.
    tied = np.isnan(measured_starts(problem))[layout.shared : layout.head]
    z, chaotic, others = problem.monitor.once(
        "search", rows, lambda: _search_few(problem.subset(rows), tied, final)
    )
    own = np.r_[np.zeros(layout.head, bool), np.tile(~tied, problem.task.count)]
    guess = informed_guess(problem)
    z, *others = (
        np.where(own, guess, layout.expand(end[: layout.head], problem.task.count))
        for end in (z, *others)
    )
    return SearchResult(z, chaotic, tuple(others))


def _search_few(problem: Problem, tied: np.ndarray, final: bool) -> SearchResult:
    task, options, monitor, rng = problem.task, problem.options, problem.monitor, problem.rng(1)
    guess, informed, shares = guess_of(task), informed_guess(problem), horizons(problem)
    work = sum(int(run.solution.steps.sum()) for run in problem.run(informed))
    work = max(work, problem.data.points if task.loss.likelihood.stepwise else 0)
    work *= task.layout.physical + task.layout.per_trajectory
    objective = Objective(task, monitor, weights=False, tied=tied)
    contest = _Contest(problem, objective)
    if final and not objective(informed, contest.setting).is_smooth:
        stop_on_bad_gradient(problem, informed)
    wanted = options.starts if final else None
    most = wanted or budget.parameter_starts(work, final)
    planned = [(informed, shares), (guess, [])]
    tries = [informed, *scatter(problem, problem.rng(11), 7 if final else 1, 1.2)]
    smooth = collocated(problem, tries) if options.collocation else None
    planned = [(smooth.z, shares), (smooth.z, []), *planned] if smooth else planned
    for index, done in enumerate(range(0, most, WIDTH)):
        count = min(WIDTH, most - done)
        drawn = scatter(problem, rng, count, 1.2 if index % 4 < 3 else 2.2)
        starts = [*planned, *((z, shares if k % 2 else []) for k, z in enumerate(drawn))][:count]
        contest.enter(starts)
        planned = []
        settled = contest.settled
        needed = options.shooting or (not settled and (final or observed_rows(problem) > 40))
        if index == 0 and needed and not monitor.should_stop():
            seeds = [informed, contest.best.z, *drawn[-2:]][: 4 if final else 1]
            if options.collocation is None and (smooth := collocated(problem, tries)):
                contest.enter([(smooth.z, shares), (smooth.z, [])])
            seeds = [] if smooth and smooth.close else seeds
            if (chaotic := _shoot(problem, contest, seeds, tied, smooth)) is not None:
                return SearchResult(chaotic, True)
        enough = (done + count >= 16 and settled) or (
            done + count >= 64 and len(contest.agreeing) >= 6
        )
        if monitor.should_stop() or (enough and not wanted):
            break
    if final:
        stop_on_bad_gradient(problem, contest.best.spoiled)
    # Of optima that fit alike, such as mirror images, the guess says which one was meant.
    equals = [end.z for end in contest.agreeing]
    failed, least = contest.best.rank
    bar = failed, least * np.exp(2 * _WORTH_WEIGHING / objective.points) + contest.atol
    others = (end.z for end in sorted(contest.ends, key=lambda end: end.rank) if end.rank <= bar)
    return SearchResult(min(equals, key=lambda z: np.linalg.norm(z - guess)), False, tuple(others))


def _shoot(
    problem: Problem,
    contest: _Contest,
    seeds: list[np.ndarray],
    tied: np.ndarray,
    smooth: Collocated | None,
) -> np.ndarray | None:
    """Enters what shooting finds in the contest. Returns it if no single run can match it."""
    shooting = make_shooting(problem, weights=False, tied=tied)
    if shooting is None:
        return None
    starts = [shooting.with_nodes(problem, z) for z in seeds]
    starts += [shooting.with_nodes(problem, smooth.z, smooth.states)] if smooth else []
    best = min((shooting.tighten(z, contest.setting) for z in starts), key=lambda point: point.rank)
    problem.monitor.report("shooting", 1, 1, best.cost / shooting.objective.points)
    z = best.z[: problem.task.size]
    contest.enter([(z, []), (z, horizons(problem))])
    # A single run may follow chaos too, but only by bending the parameters to mend its start.
    closer = (0, best.cost) < contest.best.rank
    return z if closer and shooting.chaos(best) > 3 else None


def search_each(
    problem: Problem, objective: Objective, z: np.ndarray, setting: Setting
) -> list[np.ndarray]:
    """Gives each trajectory the best of its own values from several starts.

    The vectors that follow it have other values for the trajectories that those fit as well.
    """
    task, layout = problem.task, problem.task.layout
    best = minimise(objective, z, setting, "each trajectory").point
    if layout.pooled.any() or objective.nodes:
        return [best.z]
    count = (problem.options.starts or budget.starts_for_each_trajectory(objective.points)) - 1
    own, free = slice(layout.head, task.size), objective.free.copy()
    z, costs = best.z.copy(), np.where(best.failed, np.inf, best.piece_costs)
    objective.free[: layout.head], ends = False, [best]
    for start in [informed_guess(problem), *scatter(problem, problem.rng(2), 7, 1.2)][:count]:
        start[: layout.head] = z[: layout.head]
        for share in horizons(problem):
            start = minimise(
                objective, start, setting._replace(horizon=share), None, 8, 1e-2
            ).point.z
        point = minimise(objective, start, setting, None, 40, 1e-4).point
        # A tie keeps the values nearer to the others', since many models have mirror optima.
        better = ~point.failed & (point.piece_costs < 0.99 * costs - 1e-6)
        z[own] = np.where(np.repeat(better, layout.per_trajectory), point.z[own], z[own])
        costs = np.where(better, point.piece_costs, costs)
        ends.append(point)
    objective.free[:] = free
    ties = (
        np.repeat(~end.failed & (end.piece_costs < 1.01 * costs + 1e-6), layout.per_trajectory)
        for end in ends
    )
    return [
        z,
        *(
            np.r_[z[: layout.head], np.where(t, e.z[own], z[own])]
            for t, e in zip(ties, ends, strict=True)
        ),
    ]
