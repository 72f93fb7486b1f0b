"""The search for the physical unknowns: many starts, a growing horizon and multiple shooting."""

from typing import NamedTuple

import numpy as np

from ude.fitting.collocating import Collocated, collocated
from ude.fitting.context import Context
from ude.fitting.diagnosis import stop_on_bad_gradient
from ude.fitting.marquardt import Outcome, Search, marquardt, minimise, race
from ude.fitting.objective import WIDTH, Objective, Quadratic
from ude.fitting.penalty import Setting, first_setting
from ude.fitting.preparing import guess_of
from ude.fitting.shooting import make_shooting
from ude.fitting.starts import horizons, informed_guess, measured_starts, observed_rows, scatter

_TRAJECTORIES = 32  # The search looks at no more; the polish that follows sees all.
GOOD = 10.0
"""A misfit is the percentage of the variance that is left unexplained. This is a close fit."""
_SENSITIVE = 1e8  # The mean curvature at which a change of 0.1 % moves the fit by its spread.


class Found(NamedTuple):
    z: np.ndarray
    chaotic: bool
    """Whether only segments can follow the data, because the system magnifies every error."""


class _Contest:
    """The starts that have finished, in the light of which the others are dropped early."""

    def __init__(self, context: Context, objective: Objective) -> None:
        self.context, self.objective = context, objective
        self.setting = first_setting(context.task)
        self.outcomes: list[Outcome] = []

    @property
    def best(self) -> Outcome:
        return min(self.outcomes, key=lambda outcome: outcome.point.rank)

    @property
    def misfit(self) -> float:
        point = self.best.point
        return np.inf if point.failed.any() else 2 * point.cost / self.objective.points

    @property
    def agreeing(self) -> list[Outcome]:
        failed, cost = self.best.point.rank
        bar = (failed, cost * 1.0005 + 1e-7 * self.objective.points)
        return [outcome for outcome in self.outcomes if outcome.point.rank <= bar]

    @property
    def settled(self) -> bool:
        """Whether the best is a close fit that was found again, or a fair one that most found."""
        if self.best.point.curvature.diagonal().max() > _SENSITIVE * self.objective.points:
            return False
        count, share = len(self.agreeing), len(self.agreeing) / len(self.outcomes)
        return (count >= 3 and self.misfit < GOOD) or (share >= 0.5 and self.misfit < 4 * GOOD)

    def _hopeless(self, trail: list[Quadratic]) -> bool:
        if len(trail) < 8 or not self.outcomes or self.best.point.failed.any():
            return False
        pace = trail[-1].cost / (trail[-6].cost + 1e-300)
        return trail[-1].cost * pace**20 > 1.5 * self.best.point.cost

    def enter(self, starts: list[tuple[np.ndarray, list[float]]]) -> None:
        """Races some starts, each with the shares of the rows that it fits first."""
        known = len(self.outcomes)

        def work() -> list[Outcome]:
            race(self.objective, [self._descend(*start) for start in starts], recorded=True)
            return self.outcomes[known:]

        found = self.context.monitor.once("starts", [z for z, _ in starts], work)
        self.outcomes[known:] = [Outcome(Quadratic(*point), *rest) for point, *rest in found]

    def _descend(self, z: np.ndarray, shares: list[float]) -> Search[None]:
        for share in shares:
            # A few rows leave much undetermined, and a weak anchor keeps that from wandering.
            early = self.setting._replace(horizon=share, centre=z, precision=np.full(len(z), 0.1))
            z = (yield from marquardt(self.objective, z, early, 12, 1e-2)).point.z
        outcome = yield from marquardt(self.objective, z, self.setting, 80, 1e-5, self._hopeless)
        self.outcomes.append(outcome)
        task = self.context.task
        typical = task.layout.expand(self.best.point.z[: task.layout.head], task.count)
        self.context.monitor.reached(task, typical, self.setting)
        self.context.monitor.report("search", len(self.outcomes), None, self.misfit / 2)


def search(context: Context, final: bool = True) -> Found:
    """The best shared values found, with each trajectory at the typical ones."""
    layout, rows = context.task.layout, context.sample(_TRAJECTORIES)
    # Initial values that each trajectory shows are its own from the outset.
    tied = np.isnan(measured_starts(context))[layout.shared : layout.head]
    z, chaotic = context.monitor.once(
        "search", rows, lambda: _search_few(context.subset(rows), tied, final)
    )
    head = layout.expand(z[: layout.head], context.task.count)
    own = np.r_[np.zeros(layout.head, bool), np.tile(~tied, context.task.count)]
    return Found(np.where(own, informed_guess(context), head), chaotic)


def _search_few(context: Context, tied: np.ndarray, final: bool) -> Found:
    task, options, monitor, rng = context.task, context.options, context.monitor, context.rng(1)
    guess, informed, shares = guess_of(task), informed_guess(context), horizons(context)
    work = sum(int(run.solution.steps.sum()) for run in context.run(informed))
    work = max(work, context.data.points if task.loss.kind == "transitions" else 0)
    work *= task.layout.physical + task.layout.own
    objective = Objective(task, monitor, weights=False, tied=tied)
    contest = _Contest(context, objective)
    if final:
        stop_on_bad_gradient(context, objective(informed, contest.setting))
    # With a network to come, or a costly model, a second opinion is worth less than its time.
    affordable = int(np.clip((2e6 if final else 2e5) / (work + 1), 2, 128 if final else 16))
    wanted = options.starts if final else None
    most = wanted or affordable
    planned = [(informed, shares), (guess, [])]
    tries = [informed, *scatter(context, context.rng(11), 7 if final else 1, 1.2)]
    smooth = collocated(context, tries) if options.collocation else None
    planned = [(smooth.z, shares), (smooth.z, []), *planned] if smooth else planned
    for index, done in enumerate(range(0, most, WIDTH)):
        count = min(WIDTH, most - done)
        drawn = scatter(context, rng, count, 1.2 if index % 4 < 3 else 2.2)
        starts = [*planned, *((z, shares if k % 2 else []) for k, z in enumerate(drawn))][:count]
        contest.enter(starts)
        planned = []
        settled = contest.settled
        needed = options.shooting or (not settled and (final or observed_rows(context) > 40))
        if index == 0 and needed and not monitor.should_stop():
            seeds = [informed, contest.best.point.z, *drawn[-2:]][: 4 if final else 1]
            if options.collocation is None and (smooth := collocated(context, tries)):
                contest.enter([(smooth.z, shares), (smooth.z, [])])
            seeds = [] if smooth and smooth.close else seeds
            if (chaotic := _shoot(context, contest, seeds, tied, smooth)) is not None:
                return Found(chaotic, True)
        enough = (done + count >= 16 and settled) or (
            done + count >= 64 and len(contest.agreeing) >= 6
        )
        if monitor.should_stop() or (enough and not wanted):
            break
    if final:
        stop_on_bad_gradient(context, contest.best)
    # Of optima that fit alike, such as mirror images, the guess says which one was meant.
    equals = [outcome.point.z for outcome in contest.agreeing]
    return Found(min(equals, key=lambda z: np.linalg.norm(z - guess)), False)


def _shoot(
    context: Context,
    contest: _Contest,
    seeds: list[np.ndarray],
    tied: np.ndarray,
    smooth: Collocated | None,
) -> np.ndarray | None:
    """Enters what shooting finds in the contest. Returns it if no single run can match it."""
    shooting = make_shooting(context, weights=False, tied=tied)
    if shooting is None:
        return None
    starts = [shooting.with_nodes(context, z) for z in seeds]
    starts += [shooting.with_nodes(context, smooth.z, smooth.states)] if smooth else []
    best = min((shooting.tighten(z, contest.setting) for z in starts), key=lambda point: point.rank)
    context.monitor.report("shooting", 1, 1, best.cost / shooting.objective.points)
    z = best.z[: context.task.size]
    contest.enter([(z, []), (z, horizons(context))])
    # A single run may follow chaos too, but only by bending the parameters to mend its start.
    closer = (0, best.cost) < contest.best.point.rank
    return z if closer and shooting.chaos(best) > 3 else None


def search_each(
    context: Context, objective: Objective, z: np.ndarray, setting: Setting
) -> np.ndarray:
    """Gives each trajectory the best of its own values from several starts."""
    task, layout = context.task, context.task.layout
    pooled = layout.each(lambda slot: slot.pool)[layout.shared :]
    best = minimise(objective, z, setting, "each trajectory").point
    if pooled.any() or objective.nodes:
        return best.z
    count = (context.options.starts or int(np.clip(20_000 / objective.points, 1, 8))) - 1
    own, free = slice(layout.head, task.size), objective.free.copy()
    z, costs = best.z.copy(), np.where(best.failed, np.inf, best.piece_costs)
    objective.free[: layout.head] = False
    for start in [informed_guess(context), *scatter(context, context.rng(2), 7, 1.2)][:count]:
        start[: layout.head] = z[: layout.head]
        for share in horizons(context):
            start = minimise(
                objective, start, setting._replace(horizon=share), None, 8, 1e-2
            ).point.z
        point = minimise(objective, start, setting, None, 40, 1e-4).point
        # A tie keeps the values nearer to the others', since many models have mirror optima.
        better = ~point.failed & (point.piece_costs < 0.99 * costs - 1e-6)
        z[own] = np.where(np.repeat(better, layout.own), point.z[own], z[own])
        costs = np.where(better, point.piece_costs, costs)
    objective.free[:] = free
    return z
