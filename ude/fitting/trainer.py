"""The moves that train networks on one set of observations, sized to what they cost."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ude.fitting.context import Context
from ude.fitting.diagnosis import stop_on_bad_gradient
from ude.fitting.finishing import finish_by_gradient
from ude.fitting.first_order import STEPS, batch_size, descend
from ude.fitting.marquardt import is_smooth, minimise
from ude.fitting.objective import Objective
from ude.fitting.penalty import Setting
from ude.fitting.programs import misfit
from ude.fitting.starts import horizons
from ude.fitting.unknowns import Layout
from ude.fitting.weights import MOST_FOR_JACOBIAN, anchors, decayed, inertia, released

Error = tuple[int, float]
"""Failed trajectories, then the percentage of the variance that is left unexplained."""

LEAST_DECAY = 1e-10
_AFFORDABLE = 1e8  # Solver steps times weights squared: a Jacobian of about two seconds.
_SAMPLED = 3e6  # Solver steps times weights: a gradient of a few hundredths of a second.


def is_affordable(layout: Layout, work: float) -> bool:
    """Whether Levenberg-Marquardt is. `work` is solver steps times weights."""
    return work * layout.shared <= _AFFORDABLE and layout.shared <= MOST_FOR_JACOBIAN


def usual_steps(count: int, minibatches: bool) -> int:
    """More for minibatches, which see little of the data each."""
    return int(np.clip(0.8 * count, 2 * STEPS, 8 * STEPS)) if minibatches else STEPS


class Candidate(NamedTuple):
    z: np.ndarray
    start: np.ndarray
    """Where its penalty is centred."""
    decay: float
    finished: bool = False
    """Whether a second-order stage has run."""
    narrow: bool = False
    """Whether its start was laid out with narrow units, and not drawn at random."""


class Trainer:
    """`anchored` holds the parameters near their start, which the physics alone has given."""

    def __init__(self, context: Context, setting: Setting, anchored: bool, work: float) -> None:
        self.context, self.setting, self.anchored, self.work = context, setting, anchored, work
        self.objective = Objective(context.task, context.monitor)
        layout, how = context.task.layout, context.options.finish
        self.price = work * layout.shared * context.slowness
        """Of one Jacobian."""
        self.how = ("lm" if is_affordable(layout, work) else "lbfgs") if how == "auto" else how

    def on(self, context: Context) -> "Trainer":
        return Trainer(context, self.setting, self.anchored, self.work)

    def sampled(self) -> "Trainer":
        """On as many trajectories as a finish can afford, unless the user has named the finish."""
        context = self.context
        most = int(context.task.count * _SAMPLED / self.work) + 64
        if (
            context.task.layout.own
            or context.options.finish != "auto"
            or most >= context.task.count
        ):
            return self
        part = context.subset(context.sample(most))
        return Trainer(part, self.setting, self.anchored, self.work * most / context.task.count)

    def penalised(self, candidate: Candidate, setting: Setting | None = None) -> Setting:
        z, start, decay, *_ = candidate
        firmness = anchors(z, start) if self.anchored else 1.0
        return decayed(self.context, setting or self.setting, start, decay, firmness)

    def error(self, candidate: Candidate) -> Error:
        return misfit(self.context.run(candidate.z))

    @property
    def steps(self) -> int:
        wanted, count = self.context.options.steps, self.context.task.count
        return usual_steps(count, bool(batch_size(self.context))) if wanted is None else wanted

    def descend(
        self,
        candidates: list[Candidate],
        held_out: Callable[[np.ndarray], Error] | None = None,
        again: bool = False,
    ) -> list[Candidate]:
        """The first-order stage or, `again`, a short and gentle sequel to it."""
        zs = descend(
            self.context,
            [candidate.z for candidate in candidates],
            [self.penalised(candidate) for candidate in candidates],
            self.context.options.optimizer,
            self.steps // (4 if again else 1),
            stage="all data" if again else "descent",
            growing=not again,
            error=held_out,
            gentle=again,
        )
        return [candidate._replace(z=z) for candidate, z in zip(candidates, zs, strict=True)]

    def grow(self, candidate: Candidate) -> Candidate:
        """Levenberg-Marquardt on ever more of the rows."""

        def work() -> np.ndarray:
            z = candidate.z
            for share in horizons(self.context):
                setting = self.penalised(candidate._replace(decay=10 * candidate.decay * share))
                setting = setting._replace(horizon=share)
                z = minimise(self.objective, z, setting, None, 10, 1e-2).point.z
            return z

        z = self.context.monitor.once("growing", candidate.z, work)
        return self.finish(candidate._replace(z=z))

    def converge(self, candidate: Candidate) -> Candidate:
        """The last stage. It lets go of a random start, so that seeds end more alike."""
        iterations = int(np.clip(1e8 / self.price, 25, 500))
        if self.how == "lm" and not candidate.narrow:
            start = released(self.context.task.layout, candidate.start)
            candidate = candidate._replace(start=start)
        return self.finish(candidate, iterations, 1e-10, "all data")

    def finish(
        self,
        candidate: Candidate,
        iterations: int = 25,
        tolerance: float = 1e-3,
        stage: str | None = None,
    ) -> Candidate:
        setting, monitor = self.penalised(candidate), self.context.monitor

        def marquardt() -> np.ndarray:
            ways = [setting]
            if candidate.narrow:
                # Narrow units may need to move, or to be left in place. Only a trial can tell.
                heavy = inertia(self.context.task.layout, candidate.start)
                ways.append(setting._replace(inertia=heavy))
            ends = [
                minimise(self.objective, candidate.z, way, stage, iterations, tolerance)
                for way in ways
            ]
            outcome = min(ends, key=lambda end: end.point.rank)
            if not is_smooth(outcome.point):
                stop_on_bad_gradient(self.context, outcome)
            monitor.reached(self.context.task, outcome.point.z, setting)
            return outcome.point.z

        if self.how == "lm":
            z = monitor.once("finish", candidate.z, marquardt)
        else:
            # A gradient of all the data is dear in a large ensemble, and cheap in a small one.
            count = int(np.clip(5e8 / self.work, 30, 20 * iterations))
            z = finish_by_gradient(self.context, candidate.z, setting, self.how, count)
        return candidate._replace(z=z, finished=True)
