"""Fits the physical unknowns, with any networks switched off."""

import functools

import numpy as np

from ude.fitting.collocating import collocated_guess
from ude.fitting.context import Context
from ude.fitting.diagnosis import stop_on_bad_gradient
from ude.fitting.finishing import finish_by_gradient
from ude.fitting.first_order import STEPS, descend
from ude.fitting.marquardt import minimise
from ude.fitting.noise import first_pool, settle
from ude.fitting.objective import Objective
from ude.fitting.optimum import Optimum
from ude.fitting.penalty import first_setting
from ude.fitting.preparing import guess_of, scale_states, widen_solver
from ude.fitting.programs import misfit
from ude.fitting.search import GOOD, Found, search, search_each
from ude.fitting.shooting import LINKS, make_shooting
from ude.fitting.starts import informed_guess, scatter


def fit_physics(context: Context, final: bool) -> Optimum:
    """Unless it is the `final` answer, this is a baseline and a start for the networks."""
    layout, options, setting = context.task.layout, context.options, first_setting(context.task)
    if not layout.physical + layout.own:
        objective = Objective(context.task, context.monitor, weights=False)
        return Optimum(context, objective, guess_of(context.task), setting)
    replaced = final and (options.optimizer is not None or options.steps is not None)
    context, (z, chaotic) = _descend(context) if replaced else _search(context, final)
    if chaotic and (shooting := make_shooting(context, weights=False)) is not None:
        objective = shooting.objective
        setting = setting._replace(pool=first_pool(objective), link=LINKS[-1])
        z = shooting.tighten(shooting.with_nodes(context, z), setting).z
        z = minimise(objective, z, setting, "physics").point.z
        return Optimum(context, objective, *settle(objective, z, setting))
    context = scale_states(context, z)
    objective = Objective(context.task, context.monitor, weights=False)
    setting = setting._replace(pool=first_pool(objective))
    if final and options.finish not in ("auto", "lm"):
        z = finish_by_gradient(context, z, setting, options.finish, 300)
        return Optimum(context, objective, z, setting)
    if layout.own and not replaced:
        each = functools.partial(search_each, context, objective, z, setting)
        z = context.monitor.once("each trajectory", z, each)
    while True:
        outcome = minimise(
            objective, z, setting, "physics", *((200, 1e-9) if final else (30, 1e-5))
        )
        z, setting = settle(objective, outcome.point.z, setting)
        if context.monitor.should_stop() or (wider := widen_solver(context, z)) is None:
            break
        context, objective = wider, Objective(wider.task, wider.monitor, weights=False)
    if final and not outcome.converged:
        stop_on_bad_gradient(context, outcome)
    return Optimum(context, objective, z, setting)


def _search(context: Context, final: bool) -> tuple[Context, Found]:
    """Searches again with a roomier solver if the step limit may have decided the result."""
    found = search(context, final)
    if context.monitor.should_stop():
        return context, found
    quality = misfit(context.run(found.z))
    wider = widen_solver(context, found.z)
    if wider is None and quality > (0, 4 * GOOD) and not found.chaotic:
        wider = widen_solver(context, informed_guess(context))
    if wider is None:
        return context, found
    if quality < (0, GOOD):
        return wider, found
    again = search(wider, final)
    return wider, again if again.chaotic or misfit(wider.run(again.z)) < quality else found


def _descend(context: Context) -> tuple[Context, Found]:
    """A user's first-order stage, in place of the search."""
    options, guess = context.options, guess_of(context.task)
    context = widen_solver(context, guess) or context
    guess = collocated_guess(context) if options.collocation else guess
    count = options.starts or 1
    starts = [guess, *scatter(context, context.rng(1), max(count - 1, 1), 1.2)][:count]
    setting = first_setting(context.task)
    steps = STEPS if options.steps is None else options.steps
    ends = descend(
        context, starts, [setting] * count, options.optimizer, steps, stage="descent", growing=True
    )
    best: np.ndarray = min(ends, key=lambda z: misfit(context.run(z)))
    return context, Found(best, False)


def refit(physics: Optimum, part: Context) -> np.ndarray:
    """The same optimum, moved to suit a part of the observations."""
    task = part.task.but(layout=part.task.layout.switched(False))
    if not task.layout.physical + task.layout.own:
        return physics.unknowns
    objective = Objective(task, part.monitor, weights=False)
    return minimise(objective, physics.unknowns, physics.setting._replace(link=0.0)).point.z
