"""Fits the physical unknowns, with any networks switched off."""

from typing import NamedTuple

import numpy as np

from ude.fitting.context import Context
from ude.fitting.diagnosis import stop_on_bad_gradient
from ude.fitting.marquardt import minimise, race
from ude.fitting.noise import first_pool, settle
from ude.fitting.objective import Objective
from ude.fitting.penalty import Setting, first_setting
from ude.fitting.preparing import guess_of, scale_states, widen_solver
from ude.fitting.search import search, search_each
from ude.fitting.shooting import LINKS, make_shooting


class Optimum(NamedTuple):
    context: Context
    objective: Objective
    z: np.ndarray
    """It ends with the nodes if the objective has them."""
    setting: Setting

    @property
    def unknowns(self) -> np.ndarray:
        return self.z[: self.context.task.size]


def fit_physics(context: Context, thorough: bool) -> Optimum:
    """`thorough` is for a final answer; otherwise this is a baseline, and a start for networks."""
    layout, setting = context.task.layout, first_setting(context.task)
    if not layout.physical + layout.own:
        objective = Objective(context.task, context.monitor, weights=False)
        return Optimum(context, objective, guess_of(context.task), setting)
    z, chaotic = search(context, thorough)
    if chaotic and (shooting := make_shooting(context, weights=False)) is not None:
        setting = setting._replace(pool=first_pool(shooting.objective), link=LINKS[-1])
        tight = race(
            shooting.objective, [shooting.tighten(shooting.with_nodes(context, z), setting)]
        )
        outcome, setting = settle(shooting.objective, tight[0].point.z, setting, "physics")
        return Optimum(context, shooting.objective, outcome.point.z, setting)
    context = scale_states(context, z)
    context = widen_solver(context, z) or context
    objective = Objective(context.task, context.monitor, weights=False)
    setting = setting._replace(pool=first_pool(objective))
    if context.task.layout.own:
        z = search_each(context, objective, z, setting)
    while True:
        outcome, setting = settle(objective, z, setting, "physics")
        z = outcome.point.z
        if context.monitor.should_stop() or (wider := widen_solver(context, z)) is None:
            break
        context, objective = wider, Objective(wider.task, wider.monitor, weights=False)
    if thorough and not outcome.converged:
        stop_on_bad_gradient(context, outcome)
    return Optimum(context, objective, z, setting)


def refit(optimum: Optimum, context: Context) -> np.ndarray:
    """The same optimum, moved to suit other observations of the same trajectories."""
    objective = Objective(context.task, context.monitor, weights=False)
    return minimise(objective, optimum.unknowns, optimum.setting).point.z
