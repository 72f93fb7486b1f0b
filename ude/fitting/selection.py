"""Follows each start down a path of weight decays, and ranks what it finds by held-out error."""

from collections.abc import Iterator

import numpy as np

from ude.fitting.holdout import Holdout
from ude.fitting.programs import misfit, persistence
from ude.fitting.trainer import LEAST_DECAY, Candidate, Error, Trainer

Path = list[tuple[Error, Candidate]]


def _decays(
    trainer: Trainer, candidate: Candidate, strongest: float, unjudged: bool
) -> Iterator[Candidate]:
    """Finishes under a weight decay that falls tenfold at a time.

    It ends below the residual variance over the number of points: the decay that a unit normal
    prior on each weight amounts to. But a variance that still halves at each step is the decay's
    own doing, and no measure of the noise.
    """
    context = trainer.context
    if trainer.how == "none":
        return
    if context.options.weight_decay is not None or trainer.how != "lm":
        yield trainer.sampled().finish(candidate, 100)
        return
    decay = candidate.decay if candidate.finished else strongest
    error, beyond = trainer.error(candidate)[1], False
    while not context.monitor.should_stop():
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
    trainer: Trainer, holdout: Holdout | None, first: Candidate, strongest: float, number: int
) -> Path:
    """Each candidate along a start's path, with its held-out error."""

    def judged(candidate: Candidate) -> tuple[Error, Candidate]:
        return holdout.error(candidate.z) if holdout else trainer.error(candidate), candidate

    found = []
    for step, candidate in enumerate(_decays(trainer, first, strongest, holdout is None)):
        found.append(judged(candidate))
        failed, error = found[-1][0]
        held_out = error / 2 if holdout and not failed else np.nan
        loss = trainer.error(candidate)[1] / 2
        trainer.context.monitor.report(f"start {number + 1}", step + 1, None, loss, held_out)
    # What a first-order stage left competes too: a finish must earn its place.
    descended = holdout is not None and not first.finished and first.z is not first.start
    return [judged(first), *found] if descended or not found else found


def _counterpart(path: Path, like: Candidate) -> tuple[Error, Candidate]:
    def distance(pair: tuple[Error, Candidate]) -> tuple[bool, float]:
        ratio = (pair[1].decay + LEAST_DECAY) / (like.decay + LEAST_DECAY)
        return pair[1].finished != like.finished, abs(np.log(ratio))

    return min(path, key=distance)


def _typical(pairs: Path) -> Error:
    """The median of the failures, and the geometric mean of the errors with no more than those."""
    failed = sorted(error[0] for error, _ in pairs)[(len(pairs) - 1) // 2]
    logs = [np.log(error[1] + 1e-300) for error, _ in pairs if error[0] <= failed]
    return failed, float(np.exp(np.mean(logs)))


def _is_supported(trainer: Trainer, candidate: Candidate) -> bool:
    """Whether its decay is at least that of a unit normal prior on each weight.

    Residuals that follow each other count as fewer points.
    """
    runs = trainer.context.run(candidate.z)
    rho = max(persistence(runs)[0], 0.0)
    points = max(trainer.objective.points * (1 - rho) / (1 + rho), 1.0)
    return candidate.decay >= misfit(runs)[1] / 100 / points


def rank(trainer: Trainer, paths: list[Path], holdout: Holdout | None) -> list[Candidate]:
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
        doubt = holdout.doubt(best[0][1].z, level[0][1].z) if holdout else 0.0
        return _typical(level) <= (failed, least * np.exp(doubt))

    def merit(level: Path) -> tuple[bool, float, Error]:
        leader = level[0][1]
        supported = _is_supported(trainer, leader)
        return not supported, leader.decay if supported else -leader.decay, _typical(level)

    chosen = min(filter(is_near, levels), key=merit)
    return _by_consensus(trainer, chosen, holdout) if holdout else [each for _, each in chosen]


def _by_consensus(trainer: Trainer, level: Path, holdout: Holdout) -> list[Candidate]:
    """Of starts whose errors cannot be told from the least, the one most like the others leads.

    Hidden states count too: a start that has found its own odd use for them seldom forecasts well.
    """
    (failed, least), best = level[0]
    if len(level) < 3:
        return [candidate for _, candidate in level]
    context = trainer.context
    paths = np.array(
        [
            np.concatenate(context.unpad([run.solution.ys for run in context.trace(each.z)]))
            for _, each in level
        ]
    )

    def merit(k: int) -> float:
        error, candidate = level[k]
        if error > (failed, least * np.exp(holdout.doubt(best.z, candidate.z))):
            return np.inf
        gaps = np.fmin(np.abs(paths - paths[k]) / context.task.spread, 1.0)
        return float(gaps.mean())

    return [level[k][1] for k in sorted(range(len(level)), key=merit)]
