"""Trains the networks, and chooses the start and the weight decay by held-out error."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ude.fitting.holdout import Holdout, hold_out
from ude.fitting.noise import first_pool, settle
from ude.fitting.optimum import Optimum
from ude.fitting.penalty import first_setting
from ude.fitting.physics import refit
from ude.fitting.preparing import scale_states, widen_solver
from ude.fitting.programs import misfit
from ude.fitting.record import Score
from ude.fitting.restarts import FAIR, is_stuck, rounds, shoot, unstuck
from ude.fitting.scaling import scale_networks
from ude.fitting.search import GOOD
from ude.fitting.starts import informed_guess
from ude.fitting.trainer import LEAST_DECAY, Candidate, Error, Trainer

_FINALISTS = 4


class Learned(NamedTuple):
    decay: float
    scores: dict[str, Score]
    """On the held-out part, of fits that had not seen it."""
    affordable: bool = True
    """Whether the Jacobian of all the data is."""


def learn(physics: Optimum) -> tuple[Optimum, Learned]:
    whole, base, left = _set_up(physics)
    context, options = whole.context, whole.context.options
    holdout = hold_out(context)
    inner = whole if holdout is None else whole.on(holdout.inner)
    # Levenberg-Marquardt alone is the faster where it is affordable, and far less sensitive to
    # rounding than Adam, whose end depends on the units of the data.
    direct = whole.how == "lm" and options.optimizer is None and options.steps is None
    decay = max(left / 100, LEAST_DECAY) if direct else min(1e-4, 0.1 / inner.objective.points)
    decay = decay if options.weight_decay is None else options.weight_decay
    starts = rounds(inner, physics.context.task.layout, base, decay)
    candidates = next(starts)
    context.monitor.report("network starts", 0, None, np.nan)
    if not direct:
        candidates = inner.descend(candidates, holdout and holdout.error)
    elif not whole.anchored:
        candidates = [inner.grow(candidate) for candidate in candidates]
    if whole.how == "lm" and (physics.objective.nodes or options.shooting or not whole.anchored):
        candidates = unstuck(inner, candidates, starts)
        poor = inner.error(candidates[0]) > (0, GOOD)
        if (poor or options.shooting) and (shot := shoot(whole, candidates[0])) is not None:
            if shot[1] is not None:
                return shot[1], Learned(shot[0].decay, {})
            candidates = unstuck(inner, [*candidates, inner.finish(shot[0])], iter(()))
    finalists = enumerate(candidates[: options.starts or _FINALISTS])
    paths = [_judged_path(inner, holdout, candidate, left, k) for k, candidate in finalists]
    ranked = _rank(paths, holdout)
    # A held-out sliver of a large ensemble would add nothing.
    refitted = inner.objective.points < 0.95 * whole.objective.points
    chosen, final = _on_all_data(whole, ranked, refitted)
    scores = {} if holdout is None else _held_scores(holdout, chosen, physics)
    return _settled(whole, final), Learned(final.decay, scores, whole.affordable)


def _set_up(physics: Optimum) -> tuple[Trainer, np.ndarray, float]:
    """A trainer, the point that the networks start from, and the share of variance left there."""
    context, runs = physics.context, physics.context.run(physics.unknowns)
    failed, left = misfit(runs)
    stands = physics.objective.nodes or (not failed and left < FAIR)
    base = physics.unknowns if stands else informed_guess(context)
    slowness = 1.0 if runs[0].solution.engine == "fused" else 100.0
    context = scale_states(dataclasses.replace(context, slowness=slowness), base)
    context = context.with_task(layout=scale_networks(context, base).switched(True))
    setting = first_setting(context.task)._replace(pool=first_pool(physics.objective))
    steps = sum(int(np.maximum(run.solution.steps, 20).sum()) for run in runs)
    work = max(steps, sum(map(len, context.data.ts))) * context.task.layout.shared
    setting = physics.setting._replace(link=0.0) if stands else setting
    return Trainer(context, setting, stands, work), base, left / 100 if stands else 0.1


def _path(
    trainer: Trainer, candidate: Candidate, left: float, shortest: bool
) -> Iterator[Candidate]:
    """Finishes under a weight decay that falls tenfold at a time.

    It ends below the residual variance over the number of points: the decay that a unit normal
    prior on each weight amounts to.
    """
    context = trainer.context
    if trainer.how == "none":
        return
    if context.options.weight_decay is not None or trainer.how != "lm":
        yield trainer.sampled().finish(candidate, 100)
        return
    decay = candidate.decay if candidate.finished else max(left / 100, LEAST_DECAY)
    while not context.monitor.should_stop():
        candidate = trainer.finish(candidate._replace(decay=decay))
        yield candidate
        natural = trainer.error(candidate)[1] / 100 / trainer.objective.points
        if decay < max(natural * (3 if shortest else 1), LEAST_DECAY):
            return
        decay /= 10


def _judged_path(
    trainer: Trainer, holdout: Holdout | None, first: Candidate, left: float, number: int
) -> list[tuple[Error, Candidate]]:
    """Each candidate along a start's path, with its held-out error."""

    def judged(candidate: Candidate) -> tuple[Error, Candidate]:
        return holdout.error(candidate.z) if holdout else trainer.error(candidate), candidate

    found = []
    for step, candidate in enumerate(_path(trainer, first, left, holdout is None)):
        found.append(judged(candidate))
        failed, error = found[-1][0]
        held_out = error / 2 if holdout and not failed else np.nan
        loss = trainer.error(candidate)[1] / 2
        trainer.context.monitor.report(f"start {number + 1}", step + 1, None, loss, held_out)
    # What a first-order stage left competes too: a finish must earn its place.
    descended = holdout is not None and not first.finished and first.z is not first.start
    return [judged(first), *found] if descended or not found else found


def _rank(paths: list[list[tuple[Error, Candidate]]], holdout: Holdout | None) -> list[Candidate]:
    """Each start's choice, best first.

    Errors within one standard error of the least cannot be told apart, and of those the strongest
    decay wins: a freer network is the more likely to go astray outside the data.
    """
    (failed, least), best = min((pair for path in paths for pair in path), key=lambda p: p[0])
    bar = failed, least * (1 + (holdout.standard_error(best.z) if holdout else 0.0))

    def merit(pair: tuple[Error, Candidate]) -> tuple[float, Error]:
        return -pair[1].decay if pair[0] <= bar else np.inf, pair[0]

    return [candidate for _, candidate in sorted((min(p, key=merit) for p in paths), key=merit)]


def _on_all_data(
    whole: Trainer, ranked: list[Candidate], held: bool
) -> tuple[Candidate, Candidate]:
    """The chosen candidate, and the same after it has seen the held-out part too."""
    if not held or whole.context.monitor.should_stop():
        tighten = ranked[0].finished and whole.how == "lm"
        return ranked[0], whole.converge(ranked[0]) if tighten else ranked[0]
    tried: list[tuple[Error, Candidate, Candidate]] = []
    for chosen in ranked:
        final = (
            whole.converge(chosen) if chosen.finished else whole.descend([chosen], again=True)[0]
        )
        error = whole.error(final)
        tried.append((error, chosen, final))
        if error < (0, GOOD) or whole.context.monitor.should_stop():
            break
    best = min(error for error, _, _ in tried)
    return next((chosen, final) for error, chosen, final in tried if not is_stuck(error, best))


def _settled(whole: Trainer, final: Candidate) -> Optimum:
    context, z, setting = whole.context, final.z, whole.penalised(final)
    if not context.monitor.should_stop() and (wider := widen_solver(context, z)) is not None:
        whole = whole.on(wider)
        z = whole.finish(final).z if final.finished else z
    if whole.how == "lm":
        z, setting = settle(whole.objective, z, setting)
    return Optimum(whole.context, whole.objective, z, setting)


def _held_scores(holdout: Holdout, chosen: Candidate, physics: Optimum) -> dict[str, Score]:
    alone = refit(physics, holdout.inner)
    scores = {"model": holdout.score(chosen.z), "physics": holdout.score(alone, active=False)}
    return scores | {"naive": holdout.naive()}
