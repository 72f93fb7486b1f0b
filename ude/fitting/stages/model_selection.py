"""Chooses the weight decay and the start by the error on held-out data.

Each start follows a regularisation path of falling decays. Errors within one standard error of the
least count as equal (Breiman, Friedman, Olshen and Stone, 1984).

Switching a rule off raised the forecast error on the tuning half of the quality suite by 21 % for
the floor on the decay. The consensus of starts gained nothing there, but the untouched half was
worse without it, as it was without further rounds of starts and without anchors that fade.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ude.data.dataset import Dataset
from ude.fitting.problem.inverse import Problem
from ude.fitting.problem.programs import autocorrelation, misfit
from ude.fitting.results.predict import beyond_limits, naive, score
from ude.fitting.results.record import Score
from ude.fitting.stages.trainer import LEAST_DECAY, Error, Start, Trainer

_ENSEMBLE = 8  # From this many trajectories on, whole ones are held out, in place of their ends.
_MOST = 256


class Holdout(NamedTuple):
    inner: Problem
    """What may be fitted."""
    held: Problem
    earlier: Dataset
    """The observations of `inner`. Those of `held` are its data."""

    def error(self, z: np.ndarray) -> tuple[int, float]:
        return misfit(self.held.run(z))

    def standard_error(self, best: np.ndarray, other: np.ndarray) -> float:
        """By what share chance alone could have set one `error` above the other.

        It is one standard error of the best or, where the two share most of their residuals, two of
        their difference. Residuals that follow each other count as fewer.
        """
        runs = self.held.run(best)
        rho = autocorrelation(runs)[0] ** 2
        points = max(self.held.data.points * (1 - rho) / (1 + rho), 4)
        ours, theirs = (
            np.concatenate([run.residuals[run.seen] ** 2 for run in each])
            for each in (runs, self.held.run(other))
        )
        paired = 2 * np.sqrt(np.mean((theirs - ours) ** 2) / points) / (ours.mean() + 1e-300)
        return float(min(np.sqrt(2 / points), paired))

    def score(self, z: np.ndarray, active: bool = True) -> Score:
        held = self.held.with_task(layout=self.held.task.layout.switched(active))
        columns = held.unpad([run.columns for run in held.run(z)])
        return score(beyond_limits(held, columns), held.data, held.task.loss.kind)

    def naive(self) -> Score:
        rows = [np.flatnonzero(np.isfinite(y).any(axis=1)) for y in self.held.data.ys]
        starts = [r[0] if len(r) else len(y) for r, y in zip(rows, self.held.data.ys, strict=True)]
        later = self.held.data.rows(starts, [len(t) for t in self.held.data.ts])
        return naive(self.earlier, later, self.held.task.loss.kind)


def hold_out(problem: Problem) -> Holdout | None:
    """None if that is switched off, or there is too little to divide."""
    data, share = problem.data, problem.options.holdout
    if not share:
        return None
    if len(data) >= _ENSEMBLE and not problem.task.layout.per_trajectory:
        order = problem.rng(3).permutation(len(data))
        count = int(np.clip(round(share * len(data)), 1, min(_MOST, len(data) - 1)))
        inner, held = (problem.subset(np.sort(rows)) for rows in (order[count:], order[:count]))
        return Holdout(inner, held, inner.data) if inner.data.points and held.data.points else None
    if all(t[0] == t[-1] for t in data.ts):
        return None
    earlier = data.split(last=share)[0]
    early = [np.arange(len(t)) < len(e) for t, e in zip(data.ts, earlier.ts, strict=True)]
    inner, held = (
        problem.on(data.hiding([rows == side for rows in early]), problem.args)
        for side in (False, True)
    )
    return Holdout(inner, held, earlier) if min(inner.data.points, held.data.points) >= 2 else None


Path = list[tuple[Error, Start]]


def _decays(
    trainer: Trainer, candidate: Start, strongest: float, unjudged: bool
) -> Iterator[Start]:
    """Finishes under a weight decay that falls tenfold at a time.

    It ends below the residual variance over the number of points: the decay that a unit normal
    prior on each weight amounts to. But a variance that still halves at each step is the decay's
    own doing, and no measure of the noise.
    """
    problem = trainer.problem
    if trainer.how == "none":
        return
    if problem.options.weight_decay is not None or trainer.how != "lm":
        yield trainer.sampled().finish(candidate, 100)
        return
    decay = candidate.decay if candidate.finished else strongest
    error, beyond = trainer.error(candidate)[1], False
    while not problem.monitor.should_stop():
        candidate = trainer.finish(candidate._replace(decay=decay))
        before, error = error, trainer.error(candidate)[1]
        falling = error < before / 2
        if beyond and not falling:
            return
        yield candidate
        beyond = decay < error / 100 / trainer.objective.points * (3 if unjudged else 1)
        if decay <= LEAST_DECAY or (beyond and not falling and not unjudged):
            return
        # With nothing held out the last step is the answer, so one past the end must earn it.
        beyond = beyond and unjudged
        decay /= 10


def follow(
    trainer: Trainer, holdout: Holdout | None, first: Start, strongest: float, number: int
) -> Path:
    """Each candidate along a start's path, with its held-out error."""

    def judged(candidate: Start) -> tuple[Error, Start]:
        return holdout.error(candidate.z) if holdout else trainer.error(candidate), candidate

    found = []
    for step, candidate in enumerate(_decays(trainer, first, strongest, holdout is None)):
        found.append(judged(candidate))
        failed, error = found[-1][0]
        held_out = error / 2 if holdout and not failed else np.nan
        loss = trainer.error(candidate)[1] / 2
        trainer.problem.monitor.report(f"start {number + 1}", step + 1, None, loss, held_out)
    # What a first-order stage left competes too: a finish must earn its place.
    descended = holdout is not None and not first.finished and first.z is not first.origin
    return [judged(first), *found] if descended or not found else found


def _counterpart(path: Path, like: Start) -> tuple[Error, Start]:
    def distance(pair: tuple[Error, Start]) -> tuple[bool, float]:
        ratio = (pair[1].decay + LEAST_DECAY) / (like.decay + LEAST_DECAY)
        return pair[1].finished != like.finished, abs(np.log(ratio))

    return min(path, key=distance)


def _typical(pairs: Path) -> Error:
    """The median of the failures, and the geometric mean of the errors with no more than those."""
    failed = sorted(error[0] for error, _ in pairs)[(len(pairs) - 1) // 2]
    logs = [np.log(error[1] + 1e-300) for error, _ in pairs if error[0] <= failed]
    return failed, float(np.exp(np.mean(logs)))


def _is_supported(trainer: Trainer, candidate: Start) -> bool:
    """Whether its decay is at least that of a unit normal prior on each weight.

    Residuals that follow each other count as fewer points.
    """
    runs = trainer.problem.run(candidate.z)
    rho = max(autocorrelation(runs)[0], 0.0)
    points = max(trainer.objective.points * (1 - rho) / (1 + rho), 1.0)
    return candidate.decay >= misfit(runs)[1] / 100 / points


def rank(trainer: Trainer, paths: list[Path], holdout: Holdout | None) -> list[Start]:
    """Each start at the chosen decay, best first.

    All starts judge a decay together, since one start's held-out error is largely luck. Of the
    decays whose errors cannot be told from the least, the weakest that the training residuals
    support wins, or else the strongest.
    """
    likes = {(like.decay, like.finished): like for path in paths for _, like in path}
    levels = [
        sorted((_counterpart(path, like) for path in paths), key=lambda pair: pair[0])
        for like in likes.values()
    ]
    best = min(levels, key=_typical)
    failed, least = _typical(best)

    def is_near(level: Path) -> bool:
        standard_error = holdout.standard_error(best[0][1].z, level[0][1].z) if holdout else 0.0
        return _typical(level) <= (failed, least * np.exp(standard_error))

    def merit(level: Path) -> tuple[bool, float, Error]:
        leader = level[0][1]
        supported = _is_supported(trainer, leader)
        return not supported, leader.decay if supported else -leader.decay, _typical(level)

    chosen = min(filter(is_near, levels), key=merit)
    return _by_consensus(trainer, chosen, holdout) if holdout else [each for _, each in chosen]


def _by_consensus(trainer: Trainer, level: Path, holdout: Holdout) -> list[Start]:
    """Of starts whose errors cannot be told from the least, the one most like the others leads.

    Hidden states count too: a start that has found its own odd use for them seldom forecasts well.
    """
    (failed, least), best = level[0]
    if len(level) < 3:
        return [candidate for _, candidate in level]
    problem = trainer.problem
    paths = np.array(
        [
            np.concatenate(problem.unpad([run.solution.ys for run in problem.trace(each.z)]))
            for _, each in level
        ]
    )

    def merit(k: int) -> float:
        error, candidate = level[k]
        if error > (failed, least * np.exp(holdout.standard_error(best.z, candidate.z))):
            return np.inf
        gaps = np.fmin(np.abs(paths - paths[k]) / problem.task.spread, 1.0)
        return float(gaps.mean())

    return [level[k][1] for k in sorted(range(len(level)), key=merit)]
