"""Takes the search's optimum to that of the columns' own distributions, by Fisher scoring."""

import copy

import numpy as np

from ude.core.errors import InputError
from ude.data.dataset import Dataset
from ude.fitting import budget
from ude.fitting.distributions import Cells
from ude.fitting.problem.batches import where
from ude.fitting.problem.inverse import Optimum, Problem
from ude.fitting.problem.least_squares import minimise
from ude.fitting.problem.objective import Objective
from ude.fitting.problem.preparing import guess_of
from ude.fitting.problem.regularisation import Setting
from ude.fitting.stages.finishing import finish_by_gradient
from ude.fitting.stages.noise import reweighted, variances
from ude.fitting.stages.state import FitState


def check_cells(problem: Problem) -> None:
    """At the guesses, for faults that no estimate would mend."""
    plan = problem.task.layout.system.plan
    for batch, run in zip(problem.task.batches, problem.run(guess_of(problem.task)), strict=True):
        assert run.noise is not None
        plain = (
            run.seen & run.ok[:, None, None] & (True if batch.sides is None else batch.sides == 0)
        )
        binomial = np.array([each.distribution == "binomial" for each in plan.noise])
        faults = {
            "its sd is 0 there. Add a constant part to the sd, or leave that cell empty": (
                (run.noise[..., 0] == 0) & (run.columns != batch.ys)
            ),
            "that is more than its trials": binomial & (batch.ys > run.noise[..., 1]),
        }
        for cause, found in faults.items():
            for k, row, c in np.argwhere(plain & found):
                i = int(batch.trajectory[k])
                place = where(problem.data, i, problem.data.ts[i][int(row)])
                value = f'"{plan.columns[c]}" is {batch.ys[k, row, c]:g}'
                raise InputError(f"{value} {place}, but {cause}.")


def has_observation_models(state: FitState) -> bool:
    return bool(state.problem.task.loss.noise)


def _with_noise(start: Optimum) -> tuple[Optimum, np.ndarray]:
    """Under the observation models, with the unknowns that only they depend on, which it marks."""
    problem, searched, z, setting = start
    monitor, idle = problem.monitor, np.zeros(len(z), bool)
    physical = Objective(problem.task, monitor, weights=False, nodes=searched.nodes)
    setting = reweighted(physical, setting, variances(physical, physical(z, setting), 0.0, True))
    idle[: problem.task.layout.physical] = _without_effect(physical, z, setting)
    precision = np.where(idle[: problem.task.size], 0.0, setting.precision)
    setting = setting._replace(weight=np.ones_like(setting.weight), precision=precision)
    problem = problem.exact()
    noise = Objective(problem.task, monitor, weights=False, nodes=searched.nodes)
    noise.free, z = idle, np.where(idle, np.resize(guess_of(problem.task), len(z)), z)
    z = minimise(noise, z, setting, "noise", 50, 1e-5).point.z
    return Optimum(problem, noise, z, setting), idle


def can_reweigh(state: FitState) -> bool:
    plain = not state.best.objective.nodes and state.shares is None
    return has_observation_models(state) and state.has_networks and plain


def weighted_by_noise(problem: Problem, z: np.ndarray) -> Dataset:
    """Its data, with weights that even out each column's noise, if that differs much."""
    runs, loss, data = problem.trace(z), problem.task.loss, copy.copy(problem.data)
    mean = np.concatenate(problem.unpad([run.columns for run in runs]))
    at = Cells(mean, *np.concatenate(problem.unpad([run.noise for run in runs])).transpose(2, 0, 1))
    each = [f.scatter(loss.bounded(at, f, c, np)) for c, f in enumerate(loss.families)]
    logs = np.ma.masked_invalid(np.log(np.transpose(each)) + 0 * np.concatenate(data.ys))
    logs = (logs - logs.mean(axis=0)).clip(-3, 3).filled(0.0)
    if np.abs(logs).max() > np.log(1.5):
        data.weights = tuple(np.split(np.exp(-logs), np.cumsum(list(map(len, data.ts)))[:-1]))
    return data


def reweigh(state: FitState) -> FitState:
    """Where the noise differs much from cell to cell, the networks are trained anew with weights.

    Otherwise the noisiest cells would choose the weight decay and the start.
    """
    (problem, _, z, _), physics = _with_noise(state.best)[0], state.physics
    data = weighted_by_noise(problem, z)
    if physics is None or data.weights is None:
        return state
    problem = physics.problem.on(data, problem.args)
    objective = Objective(problem.task, problem.monitor, weights=False)
    z = minimise(objective, physics.z, physics.setting, None, 30, 1e-5).point.z
    return state._replace(optimum=Optimum(problem, objective, z, physics.setting), learned=None)


def maximise_likelihood(state: FitState) -> FitState:
    """First the unknowns that only the noise depends on, then all."""
    (problem, _, z, setting), idle = _with_noise(state.best)
    searched, learned = state.best.objective, state.learned
    layout, monitor, nodes = problem.task.layout, problem.monitor, searched.nodes
    objective = Objective(problem.task, monitor, weights=state.has_networks, nodes=nodes)
    objective.free = searched.free
    if layout.pooled.any() and problem.task.count > 1 and not nodes:
        pass  # At the joint mode, the trajectories' own values would explain the noise away.
    elif not learned or budget.affords_jacobians(learned.work * problem.task.count, layout.shared):
        effort = (60, 1e-6) if learned else (200, 1e-10)
        z = minimise(objective, z, setting, "likelihood", *effort).point.z
    else:
        iterations = budget.lbfgs_iterations(learned.work * problem.task.count, 300)
        z = finish_by_gradient(problem, z, setting, "lbfgs", iterations)
    size = problem.task.size
    rivals = tuple(r._replace(z=np.where(idle[:size], z[:size], r.z)) for r in state.rivals)
    optimum = Optimum(problem, objective, z, setting)
    return state._replace(optimum=optimum, rivals=rivals, noise_unknowns=int(idle.sum()))


def _without_effect(objective: Objective, z: np.ndarray, setting: Setting) -> np.ndarray:
    """Marks the shared values that no prediction depends on. A prior alone moves none."""
    curvature = objective(z, setting).curvature.diagonal()
    rows, _, penalty = objective.penalty.quadratic(z, setting)[1][0]
    return (curvature[rows] == penalty)[: objective.task.layout.physical]
