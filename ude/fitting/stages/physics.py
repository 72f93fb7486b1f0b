"""The stages that fit the physical unknowns, with any networks switched off."""

import dataclasses
import functools

import numpy as np

from ude.fitting import budget
from ude.fitting.problem.inverse import Optimum, Problem
from ude.fitting.problem.least_squares import minimise
from ude.fitting.problem.objective import Objective
from ude.fitting.problem.preparing import guess_of, scale_zero_guesses
from ude.fitting.problem.programs import GOOD, misfit
from ude.fitting.problem.regularisation import first_setting
from ude.fitting.problem.tolerances import scale_states, widen_solver
from ude.fitting.stages.diagnosis import stop_on_bad_gradient
from ude.fitting.stages.direct_collocation import collocated_guess
from ude.fitting.stages.finishing import finish_by_gradient
from ude.fitting.stages.first_order import descend
from ude.fitting.stages.multiple_shooting import LINKS, make_shooting
from ude.fitting.stages.multistart import SearchResult, search, search_each
from ude.fitting.stages.noise import first_pool, settle
from ude.fitting.stages.starts import informed_guess, scatter
from ude.fitting.stages.state import FitState, Rival


def search_parameters(state: FitState) -> FitState:
    """By multistart, or by the user's own optimiser. A chaotic fit ends here, in segments."""
    problem, final = _first_problem(state), not state.has_networks
    layout, setting = problem.task.layout, first_setting(problem.task)
    if not layout.physical + layout.per_trajectory:
        objective = Objective(problem.task, problem.monitor, weights=False)
        return state._replace(optimum=Optimum(problem, objective, guess_of(problem.task), setting))
    replaced = final and problem.options.has_own_descent
    problem, (z, chaotic, others) = _descend(problem) if replaced else _search(problem, final)
    if chaotic and (shooting := make_shooting(problem, weights=False)) is not None:
        objective = shooting.objective
        setting = setting._replace(pool=first_pool(objective), link=LINKS[-1])
        z = shooting.tighten(shooting.with_nodes(problem, z), setting).z
        z = minimise(objective, z, setting, "physics").point.z
        return state._replace(optimum=Optimum(problem, objective, *settle(objective, z, setting)))
    problem = scale_states(problem, z)
    objective = Objective(problem.task, problem.monitor, weights=False)
    setting = setting._replace(pool=first_pool(objective))
    rivals = tuple(map(Rival, others if final else ()))
    return state._replace(optimum=Optimum(problem, objective, z, setting), rivals=rivals)


def can_refine(state: FitState) -> bool:
    layout = state.problem.task.layout
    return bool(layout.physical + layout.per_trajectory) and not state.best.objective.nodes


def refine_parameters(state: FitState) -> FitState:
    """On all the data: each trajectory's own values, then everything, in turn with the noise."""
    (problem, objective, z, setting), final = state.best, not state.has_networks
    options, monitor = problem.options, problem.monitor
    if final and options.finish not in ("auto", "lm"):
        z = finish_by_gradient(problem, z, setting, options.finish, 300)
        return state._replace(optimum=state.best._replace(z=z), rivals=())
    if problem.task.layout.per_trajectory and not (final and options.has_own_descent):
        each = functools.partial(search_each, problem, objective, z, setting)
        z, *others = monitor.once("each trajectory", z, each)
        state = state._replace(rivals=(*state.rivals, *map(Rival, others if final else ())))
    while True:
        end = minimise(objective, z, setting, "physics", *((200, 1e-9) if final else (30, 1e-5)))
        z, setting = settle(objective, end.point.z, setting)
        if monitor.should_stop() or (wider := widen_solver(problem, z)) is None:
            break
        problem, objective = wider, Objective(wider.task, monitor, weights=False)
    if final and not end.converged:
        stop_on_bad_gradient(problem, end.spoiled)
    return state._replace(optimum=Optimum(problem, objective, z, setting))


def _first_problem(state: FitState) -> Problem:
    """Scaled at the guesses. If processes share the data, it is their common sample."""
    shares = state.shares
    problem = shares.sample if shares else state.problem
    options = problem.options
    if callable(options.loss):
        # Least squares finds the way, and the user's optimisers then work on the user's loss.
        options = dataclasses.replace(options, optimizer=None, steps=None, finish="auto")
    elif shares and not shares.is_whole and options.steps is not None:
        usual = budget.first_order_steps(len(problem.data), True)
        options = dataclasses.replace(options, steps=min(options.steps, usual))
    problem = problem.but(options=options).with_task(layout=problem.task.layout.switched(False))
    return scale_zero_guesses(scale_states(problem, informed_guess(problem)))


def _search(problem: Problem, final: bool) -> tuple[Problem, SearchResult]:
    """Searches again with a roomier solver if the step limit may have decided the result."""
    found = search(problem, final)
    if problem.monitor.should_stop():
        return problem, found
    quality = misfit(problem.run(found.z))
    wider = widen_solver(problem, found.z)
    if wider is None and quality > (0, 4 * GOOD) and not found.chaotic:
        wider = widen_solver(problem, informed_guess(problem))
    if wider is None:
        return problem, found
    if quality < (0, GOOD):
        return wider, found
    again = search(wider, final)
    return wider, again if again.chaotic or misfit(wider.run(again.z)) < quality else found


def _descend(problem: Problem) -> tuple[Problem, SearchResult]:
    options, guess = problem.options, guess_of(problem.task)
    problem = widen_solver(problem, guess) or problem
    guess = collocated_guess(problem) if options.collocation else guess
    count = options.starts or 1
    starts = [guess, *scatter(problem, problem.rng(1), max(count - 1, 1), 1.2)][:count]
    settings = [first_setting(problem.task)] * count
    ends = descend(problem, starts, settings, options.optimizer, options.steps, growing=True)
    best: np.ndarray = min(ends, key=lambda z: misfit(problem.run(z)))
    return problem, SearchResult(best, False)
