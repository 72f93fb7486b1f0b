"""The stages that train the networks, and choose their start and weight decay by held-out error."""

from collections.abc import Iterator

import numpy as np

from ude.fitting import budget
from ude.fitting.problem.inverse import Optimum, Problem
from ude.fitting.problem.least_squares import minimise
from ude.fitting.problem.network_scaling import scale_networks
from ude.fitting.problem.objective import Objective
from ude.fitting.problem.parameter_layout import Layout
from ude.fitting.problem.programs import FAIR, GOOD, misfit
from ude.fitting.problem.regularisation import draw_weights, first_setting
from ude.fitting.problem.tolerances import scale_states, widen_solver
from ude.fitting.stages import simple_terms
from ude.fitting.stages.first_order import batch_size
from ude.fitting.stages.model_selection import follow, hold_out, rank
from ude.fitting.stages.multiple_shooting import in_segments, shoot
from ude.fitting.stages.noise import first_pool, settle
from ude.fitting.stages.starts import informed_guess, scatter
from ude.fitting.stages.state import FitState, Learned, Rival, Training
from ude.fitting.stages.trainer import LEAST_DECAY, Error, Start, Trainer


def draw_networks(state: FitState) -> FitState:
    """Scales the networks along the physics' own paths, holds data out, and draws first weights."""
    physics = state.best
    problem, monitor = physics.problem, physics.problem.monitor
    monitor.met("physics", 0, problem.task, physics.unknowns, physics.setting)
    whole, base, left = _trainer(physics)
    simple = []
    if whole.is_direct and not physics.objective.nodes and simple_terms.applies(problem):
        simple = simple_terms.search_terms(whole, physics)
    if simple:
        base = simple[0].z
        started = scale_states(whole.problem.with_task(layout=simple[0].layout), base)
        whole, left = (
            Trainer(started, whole.setting, True, whole.work),
            misfit(started.run(base))[1] / 100,
        )
    holdout = hold_out(whole.problem)
    inner = whole if holdout is None else whole.on(holdout.inner)
    # A network that grows slowly out of the physics ends in a better basin than one set free.
    strongest = max(left / (10 if whole.anchored else 100), LEAST_DECAY)
    decay = strongest if whole.is_direct else min(1e-4, 0.1 / inner.objective.points)
    decay = decay if problem.options.weight_decay is None else problem.options.weight_decay
    rounds = _rounds(inner, problem.task.layout, base, decay)
    training = Training(whole, inner, holdout, next(rounds), rounds, strongest, simple)
    monitor.report("network starts", 0, None, np.nan)
    return state._replace(physics=physics, training=training)


def warm_up(state: FitState) -> FitState:
    """On a growing horizon, unless Levenberg-Marquardt can start from physics that fits."""
    whole, inner, holdout, candidates, *_ = _training(state)
    if not whole.is_direct:
        candidates = inner.descend(candidates, holdout and holdout.error)
    elif not whole.anchored:
        candidates = [inner.grow(candidate) for candidate in candidates]
    return _with(state, candidates)


def may_be_stuck(state: FitState) -> bool:
    if state.training is None or (whole := state.training.whole).how != "lm":
        return False
    return bool(state.best.objective.nodes or whole.problem.options.shooting or not whole.anchored)


def restart(state: FitState) -> FitState:
    """While the fit is poor: more starts, then multiple shooting. A chaotic fit ends here."""
    whole, inner, _, candidates, reserves, *_ = _training(state)
    candidates = _unstuck(inner, candidates, reserves)
    wanted = inner.error(candidates[0]) > (0, GOOD) or whole.problem.options.shooting
    if not wanted or (shot := shoot(whole, candidates[0])) is None:
        return _with(state, candidates)
    if shot.chaotic:
        best, decay = in_segments(whole, shot)
        learned = Learned(decay, {}, whole.work_of_one)
        return state._replace(optimum=best, training=None, learned=learned)
    return _with(state, _unstuck(inner, [*candidates, inner.finish(shot.candidate)], iter(())))


def choose_weight_decay(state: FitState) -> FitState:
    """Follows each finalist down the regularisation path. The best then comes first."""
    _, inner, holdout, candidates, _, strongest, _ = _training(state)
    finalists = enumerate(candidates[: inner.problem.options.starts or budget.FINALISTS])
    paths = [follow(inner, holdout, candidate, strongest, k) for k, candidate in finalists]
    return _with(state, rank(inner, paths, holdout))


def train_on_all_data(state: FitState) -> FitState:
    """The chosen start sees the held-out part too, in turn with the noise."""
    whole, inner, holdout, ranked, *_ = _training(state)
    final = chosen = ranked[0]
    # A held-out sliver of a large ensemble would add nothing.
    unseen = inner.objective.points < 0.95 * whole.objective.points
    unseen = unseen and not whole.problem.monitor.should_stop()
    if chosen.finished and (unseen or whole.how == "lm"):
        final = whole.converge(chosen)
    elif unseen:
        (final,) = whole.descend([chosen], again=True)
    scores, simple = {}, _training(state).simple
    plain = simple_terms.if_as_good(whole, simple[0], final, chosen.origin) if simple else None
    if holdout is not None:
        if plain is not None:
            part = plain.objective.like(inner.problem.task)
            chosen = chosen._replace(z=minimise(part, plain.z, plain.setting).point.z)
        alone = holdout.score(_refitted(state.best, holdout.inner), active=False)
        scores = {"model": holdout.score(chosen.z), "physics": alone, "naive": holdout.naive()}
    learned = Learned(final.decay, scores, whole.work_of_one, final.finished)
    problem, objective, z, setting = plain or (
        whole.problem,
        whole.objective,
        final.z,
        whole.penalised(final),
    )
    if not problem.monitor.should_stop() and (wider := widen_solver(problem, z)) is not None:
        problem, objective = wider, objective.like(wider.task)
        z = whole.on(wider).finish(final).z if final.finished and plain is None else z
    if whole.how == "lm":
        z, setting = settle(objective, z, setting)
    rivals = [Rival(each.z) for each in ranked[1:] if whole.how == "lm"]
    if plain is not None:
        learned = learned._replace(simple=simple[0].text)
        rivals = [Rival(np.where(objective.free, each.z, z), term=each) for each in simple[1:]]
    best = Optimum(problem, objective, z, setting)
    return state._replace(optimum=best, training=None, learned=learned, rivals=tuple(rivals))


def _training(state: FitState) -> Training:
    assert state.training is not None
    return state.training


def _with(state: FitState, candidates: list[Start]) -> FitState:
    return state._replace(training=_training(state)._replace(candidates=candidates))


def _trainer(physics: Optimum) -> tuple[Trainer, np.ndarray, float]:
    """With the point that the networks start from, and the share of the variance left there."""
    problem, runs = physics.problem, physics.problem.run(physics.unknowns)
    failed, left = misfit(runs)
    stands = physics.objective.nodes or (not failed and left < FAIR)
    base = physics.unknowns if stands else informed_guess(problem)
    problem = scale_states(problem, base)
    problem = problem.with_task(layout=scale_networks(problem, base).switched(True))
    setting = first_setting(problem.task)._replace(pool=first_pool(physics.objective))
    steps = sum(int(np.maximum(run.solution.steps, 20).sum()) for run in runs)
    work = max(steps, sum(map(len, problem.data.ts))) * problem.task.layout.shared
    setting = physics.setting._replace(link=0.0) if stands else setting
    return Trainer(problem, setting, bool(stands), work), base, left / 100 if stands else 0.1


def _rounds(
    trainer: Trainer, layout: Layout, base: np.ndarray, decay: float
) -> Iterator[list[Start]]:
    """Sets of starts. Where there are only the guesses to go by, most stray from those.

    `layout` holds the networks as they were given, before this fit has scaled them.
    """
    problem, rng = trainer.problem, trainer.problem.rng(5)
    usual = 1 if batch_size(problem) else budget.network_starts(trainer.price, trainer.anchored)
    count = problem.options.starts or usual
    for turn in range(1 if problem.options.starts else budget.network_rounds(trainer.price)):
        strays = scatter(problem, rng, count, 0.5)
        near = count if trainer.anchored else 0 if turn else -(-count // 2)
        zs = [base if k < near else strays[k] for k in range(count)]
        zs = [draw_weights(layout, z, rng, first=not turn and not k) for k, z in enumerate(zs)]
        yield [Start(z, z, decay) for z in zs]


def _is_stuck(error: Error, best: Error) -> bool:
    """Held-out error cannot tell: a flat line forecasts better than a cycle that is out of step."""
    return error > (best[0], max(1.2 * best[1], min(4 * best[1], GOOD), 1.0))


def _unstuck(
    trainer: Trainer, candidates: list[Start], reserves: Iterator[list[Start]]
) -> list[Start]:
    """Those that are not stuck, best first. While all fit poorly and disagree, more are tried."""
    found: list[tuple[Error, Start]] = []
    while True:
        for candidate in candidates:
            if not candidate.finished and trainer.error(candidate) > (0, GOOD):
                candidate = trainer.finish(candidate)
            found.append((trainer.error(candidate), candidate))
            loss = min(found, key=lambda pair: pair[0])[0][1] / 2
            trainer.problem.monitor.report("network starts", len(found), None, loss)
        found.sort(key=lambda pair: pair[0])
        fair = [candidate for error, candidate in found if not _is_stuck(error, found[0][0])]
        agreed = found[0][0] < (0, FAIR) and 2 * len(fair) > len(found)
        if found[0][0] < (0, GOOD) or agreed or trainer.problem.monitor.should_stop():
            return fair
        if not (candidates := next(reserves, [])):
            return fair
        # Adam ends in other basins than Levenberg-Marquardt does, and often in better ones.
        gentler = [candidate._replace(decay=candidate.decay / 10) for candidate in candidates]
        ends = zip(trainer.descend(gentler), candidates, strict=True)
        candidates = [candidate._replace(z=end.z) for end, candidate in ends]


def _refitted(physics: Optimum, part: Problem) -> np.ndarray:
    """The physics alone, moved to suit a part of the observations."""
    task = part.task.but(layout=part.task.layout.switched(False))
    if not task.layout.physical + task.layout.per_trajectory:
        return physics.unknowns
    objective = Objective(task, part.monitor, weights=False)
    return minimise(objective, physics.unknowns, physics.setting._replace(link=0.0)).point.z
