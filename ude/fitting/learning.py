"""Trains the networks, and chooses the start and the weight decay by held-out error."""

from typing import NamedTuple

import numpy as np

from ude.fitting.first_order import descend
from ude.fitting.holdout import hold_out
from ude.fitting.marquardt import minimise
from ude.fitting.objective import Objective
from ude.fitting.optimum import Optimum
from ude.fitting.penalty import first_setting
from ude.fitting.preparing import scale_states
from ude.fitting.programs import misfit
from ude.fitting.record import Score
from ude.fitting.scaling import scale_networks
from ude.fitting.search import stands_alone
from ude.fitting.starts import informed_guess
from ude.fitting.weights import decayed, draw_weights

_DECAYS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10)
_USUAL_DECAY = 1e-4


class Learned(NamedTuple):
    decay: float
    scores: dict[str, Score]


class Candidate(NamedTuple):
    error: tuple[int, float]
    z: np.ndarray
    start: np.ndarray
    decay: float


def learn(physics: Optimum) -> tuple[Optimum, Learned]:
    context, options = physics.context, physics.context.options
    stands = physics.objective.nodes or stands_alone(context, physics.unknowns)
    base = physics.unknowns if stands else informed_guess(context)
    context = scale_states(context, base)
    context = context.with_task(layout=scale_networks(context, base).switched(True))
    holdout, rng = hold_out(context), context.rng(5)
    inner = context if holdout is None else holdout.inner
    setting = first_setting(context.task)
    starts = [
        draw_weights(context.task.layout, base, rng, k == 0) for k in range(options.starts or 4)
    ]
    error = holdout.error if holdout else lambda z: misfit(context.run(z))
    first = _USUAL_DECAY if options.weight_decay is None else options.weight_decay
    settings = [decayed(inner, setting, start, first, stands) for start in starts]
    steps = 1000 if options.steps is None else options.steps
    zs = descend(
        inner, starts, settings, options.optimizer, steps, stage="adam", growing=True, error=error
    )
    best = min(
        (Candidate(error(z), z, s, first) for z, s in zip(zs, starts, strict=True)),
        key=lambda c: c.error,
    )
    objective = Objective(context.task, context.monitor)
    setting = decayed(context, setting, best.start, best.decay, stands)
    z = minimise(objective, best.z, setting, "finish", 30).point.z
    scores = {}
    if holdout:
        scores = {"model": holdout.score(best.z), "naive": holdout.naive()}
    return Optimum(context, objective, z, setting), Learned(best.decay, scores)
