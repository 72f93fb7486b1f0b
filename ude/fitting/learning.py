"""Trains the networks, and chooses the start and the weight decay by held-out error."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ude.fitting.first_order import batch_size
from ude.fitting.holdout import Holdout, hold_out
from ude.fitting.marquardt import minimise, race
from ude.fitting.noise import first_pool, settle
from ude.fitting.optimum import Optimum
from ude.fitting.penalty import first_setting
from ude.fitting.physics import refit
from ude.fitting.preparing import scale_states, widen_solver
from ude.fitting.programs import misfit
from ude.fitting.record import Score
from ude.fitting.scaling import scale_networks
from ude.fitting.search import GOOD
from ude.fitting.shooting import LINKS, make_shooting
from ude.fitting.starts import informed_guess, scatter
from ude.fitting.trainer import Candidate, Error, Trainer
from ude.fitting.weights import draw_weights

_STANDS = 50.0  # The physics stands alone if it leaves less than this percentage of the variance.
_LEAST_DECAY = 1e-10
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
    decay = max(left / 100, _LEAST_DECAY) if direct else min(1e-4, 0.1 / inner.objective.points)
    starts = _rounds(inner, base, decay if options.weight_decay is None else options.weight_decay)
    candidates = next(starts)
    if not direct:
        candidates = inner.descend(candidates, holdout and holdout.error)
    elif not whole.anchored:
        candidates = [inner.grow(candidate) for candidate in candidates]
    if whole.how == "lm" and (physics.objective.nodes or not whole.anchored):
        candidates = _unstuck(inner, candidates, starts)
        if (chaotic := _in_segments(whole, inner, candidates, physics.objective.nodes)) is not None:
            return chaotic
    ranked = sorted(
        (
            _best_along(inner, holdout, c, left, k)
            for k, c in enumerate(candidates[:_FINALISTS] if not options.starts else candidates)
        ),
        key=lambda pair: pair[0],
    )
    # A held-out sliver of a large ensemble would add nothing.
    refitted = inner.objective.points < 0.95 * whole.objective.points
    chosen, final = _on_all_data(whole, [c for _, c in ranked], refitted)
    scores = {} if holdout is None else _held_scores(holdout, chosen, physics)
    return _settled(whole, final), Learned(final.decay, scores, whole.affordable)


def _set_up(physics: Optimum) -> tuple[Trainer, np.ndarray, float]:
    """A trainer, the point that the networks start from, and the share of variance left there."""
    context, runs = physics.context, physics.context.run(physics.unknowns)
    failed, left = misfit(runs)
    stands = physics.objective.nodes or (not failed and left < _STANDS)
    base = physics.unknowns if stands else informed_guess(context)
    context = scale_states(context, base)
    context = context.with_task(layout=scale_networks(context, base).switched(True))
    setting = first_setting(context.task)._replace(pool=first_pool(physics.objective))
    steps = sum(int(np.maximum(run.solution.steps, 20).sum()) for run in runs)
    work = max(steps, sum(map(len, context.data.ts))) * context.task.layout.shared
    setting = physics.setting._replace(link=0.0) if stands else setting
    return Trainer(context, setting, stands, work), base, left / 100 if stands else 0.1


def _rounds(trainer: Trainer, base: np.ndarray, decay: float) -> Iterator[list[Candidate]]:
    """Sets of starts. Where there are only the guesses to go by, most stray from those."""
    context, rng = trainer.context, trainer.context.rng(5)
    layout, size = context.task.layout, trainer.work * context.task.layout.shared
    count = context.options.starts or (
        1 if batch_size(context) else int(np.clip(4e7 / size, 1, 4 if trainer.anchored else 8))
    )
    for turn in range(1 if context.options.starts else int(np.clip(4e6 / size, 1, 4))):
        strays = scatter(context, rng, count, 0.5)
        near = count if trainer.anchored else 0 if turn else -(-count // 2)
        zs = [base if k < near else strays[k] for k in range(count)]
        zs = [draw_weights(layout, z, rng, first=not turn and not k) for k, z in enumerate(zs)]
        yield [Candidate(z, z, decay) for z in zs]


def _is_stuck(error: Error, best: Error) -> bool:
    """Held-out error cannot tell: a flat line forecasts better than a cycle that is out of step."""
    return error > (best[0], max(1.2 * best[1], min(4 * best[1], GOOD), 1.0))


def _unstuck(
    trainer: Trainer, candidates: list[Candidate], starts: Iterator[list[Candidate]]
) -> list[Candidate]:
    """Those that are not stuck, best first. While all fit poorly and disagree, more are tried."""
    found: list[tuple[Error, Candidate]] = []
    while True:
        for candidate in candidates:
            if not candidate.finished and trainer.error(candidate) > (0, GOOD):
                candidate = trainer.finish(candidate)
            found.append((trainer.error(candidate), candidate))
            loss = min(found, key=lambda pair: pair[0])[0][1] / 2
            trainer.context.monitor.report("network starts", len(found), None, loss)
        found.sort(key=lambda pair: pair[0])
        fair = [candidate for error, candidate in found if not _is_stuck(error, found[0][0])]
        agreed = found[0][0] < (0, _STANDS) and 2 * len(fair) > len(found)
        if found[0][0] < (0, GOOD) or agreed or trainer.context.monitor.should_stop():
            return fair
        if not (candidates := next(starts, [])):
            return fair
        # Adam ends in other basins than Levenberg-Marquardt does, and often in better ones.
        gentler = [candidate._replace(decay=candidate.decay / 10) for candidate in candidates]
        ends = zip(trainer.descend(gentler), candidates, strict=True)
        candidates = [candidate._replace(z=end.z) for end, candidate in ends]


def _in_segments(
    whole: Trainer, inner: Trainer, candidates: list[Candidate], expected: bool
) -> tuple[Optimum, Learned] | None:
    """Tries multiple shooting on a poor fit, and keeps it if the system proves to be chaotic."""
    context, options = whole.context, whole.context.options
    wanted = expected or options.shooting or inner.error(candidates[0]) > (0, GOOD)
    if not wanted or context.monitor.should_stop() or (shooting := make_shooting(context)) is None:
        return None
    candidate = candidates[0]._replace(z=candidates[0].start)
    start = shooting.with_nodes(context, candidate.z)
    whole = Trainer(context, first_setting(context.task), whole.anchored, whole.work)
    setting = whole.penalised(candidate)
    point = race(shooting.objective, [shooting.tighten(start, setting)])[0].point
    context.monitor.report("shooting", 1, 1, point.cost / shooting.objective.points)
    if shooting.chaos(point) <= 3:
        return None
    while options.weight_decay is None:
        left = point.squares.sum() / shooting.objective.points / 100
        if candidate.decay / 10 < max(left / shooting.objective.points, _LEAST_DECAY):
            break
        candidate = candidate._replace(decay=candidate.decay / 10)
        setting = whole.penalised(candidate)._replace(link=LINKS[-1])
        point = minimise(shooting.objective, point.z, setting, "shooting", 25, 1e-3).point
    setting = whole.penalised(candidate)._replace(link=LINKS[-1])
    return Optimum(context, shooting.objective, point.z, setting), Learned(candidate.decay, {})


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
    decay = candidate.decay if candidate.finished else max(left / 100, _LEAST_DECAY)
    while not context.monitor.should_stop():
        candidate = trainer.finish(candidate._replace(decay=decay))
        yield candidate
        natural = trainer.error(candidate)[1] / 100 / trainer.objective.points
        if decay < max(natural * (3 if shortest else 1), _LEAST_DECAY):
            return
        decay /= 10


def _best_along(
    trainer: Trainer, holdout: Holdout | None, first: Candidate, left: float, number: int
) -> tuple[Error, Candidate]:
    def judged(candidate: Candidate) -> tuple[Error, Candidate]:
        return holdout.error(candidate.z) if holdout else trainer.error(candidate), candidate

    best = judged(first)
    for step, candidate in enumerate(_path(trainer, first, left, holdout is None)):
        (failed, error), _ = now = judged(candidate)
        # A freer network must earn its place.
        if holdout is None or (failed, 1.05 * error) < best[0] or best[1].z is best[1].start:
            best = now
        held_out = error / 2 if holdout and not failed else np.nan
        loss = trainer.error(candidate)[1] / 2
        trainer.context.monitor.report(f"start {number + 1}", step + 1, None, loss, held_out)
    return best


def _on_all_data(
    whole: Trainer, ranked: list[Candidate], held: bool
) -> tuple[Candidate, Candidate]:
    """The chosen candidate, and the same after it has seen the held-out part too."""
    if not held:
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
    return next((chosen, final) for error, chosen, final in tried if not _is_stuck(error, best))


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
