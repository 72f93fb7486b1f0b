"""Trains the networks, and chooses the start and the weight decay by held-out error."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ude.fitting.chaos import in_segments, shoot
from ude.fitting.detail import lacks_detail, narrow_rival
from ude.fitting.holdout import Holdout, hold_out
from ude.fitting.noise import first_pool, settle
from ude.fitting.optimum import Optimum
from ude.fitting.penalty import first_setting
from ude.fitting.physics import refit
from ude.fitting.preparing import scale_states, widen_solver
from ude.fitting.programs import misfit
from ude.fitting.record import Score
from ude.fitting.restarts import FAIR, is_stuck, rounds, unstuck
from ude.fitting.scaling import scale_networks
from ude.fitting.search import GOOD
from ude.fitting.selection import follow, rank
from ude.fitting.starts import informed_guess
from ude.fitting.trainer import LEAST_DECAY, Candidate, Error, Trainer

_FINALISTS = 4


class Learned(NamedTuple):
    decay: float
    scores: dict[str, Score]
    """On the held-out part, of fits that had not seen it."""
    work: float
    """Solver steps times weights, for one trajectory."""
    finished: bool = True
    """Whether a second-order stage earned its place."""
    narrow: bool = False
    """Whether the start with narrow units won."""


def learn(physics: Optimum) -> tuple[Optimum, Learned]:
    whole, base, left = _set_up(physics)
    context, options = whole.context, whole.context.options
    holdout, work = hold_out(context), whole.work / context.task.count
    inner = whole if holdout is None else whole.on(holdout.inner)
    # Levenberg-Marquardt alone is the faster where it is affordable.
    direct = whole.how == "lm" and options.optimizer is None and options.steps is None
    # A network that grows slowly out of the physics ends in a better basin than one set free.
    strongest = max(left / (10 if whole.anchored else 100), LEAST_DECAY)
    decay = strongest if direct else min(1e-4, 0.1 / inner.objective.points)
    decay = decay if options.weight_decay is None else options.weight_decay
    given = physics.context.task.layout
    starts = rounds(inner, given, base, decay)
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
            if shot.chaotic:
                best, decay = in_segments(whole, shot)
                return best, Learned(decay, {}, work)
            candidates = unstuck(inner, [*candidates, inner.finish(shot.candidate)], iter(()))
    finalists = enumerate(candidates[: options.starts or _FINALISTS])
    paths = [follow(inner, holdout, candidate, strongest, k) for k, candidate in finalists]
    ranked = rank(inner, paths, holdout)
    searching = direct and options.starts is None and not context.monitor.should_stop()
    if searching and holdout and lacks_detail(inner, given, ranked[0].z):
        rival = narrow_rival(inner, holdout, paths, given, base, strongest)
        ranked = ranked if rival is None else [rival, *ranked]
    # A held-out sliver of a large ensemble would add nothing.
    refitted = inner.objective.points < 0.95 * whole.objective.points
    chosen, final = _on_all_data(whole, ranked, refitted)
    scores = {} if holdout is None else _held_scores(holdout, chosen, physics)
    return _settled(whole, final), Learned(final.decay, scores, work, final.finished, final.narrow)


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
