"""One fit from end to end: the physics, then the networks, then the scores."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import PyTree

from ude.core.errors import UdeError
from ude.core.solution import Status
from ude.data.dataset import Dataset
from ude.fitting import journal, store
from ude.fitting.cautions import check_new_data
from ude.fitting.context import Context
from ude.fitting.devices import stoppable, working_on
from ude.fitting.finishing import minimise_own_loss
from ude.fitting.forgetting import forgetting
from ude.fitting.learning import Learned, learn
from ude.fitting.monitor import Monitor, Progress
from ude.fitting.objective import Objective
from ude.fitting.optimum import Optimum
from ude.fitting.options import Options
from ude.fitting.physics import fit_physics
from ude.fitting.predict import place
from ude.fitting.preparing import guess_of, prepare, scale_states, scale_zero_guesses
from ude.fitting.record import Fit
from ude.fitting.shares import Shares, divide
from ude.fitting.starts import informed_guess
from ude.fitting.task import Task
from ude.fitting.together import briefly, on_all_shares, overall
from ude.fitting.uncertainty import add_uncertainty
from ude.fitting.verdict import add_scores, check_test

_INTERVALS = 4e8  # Solver steps times weights squared: a Jacobian of a few seconds.
_MOST_UNKNOWNS = 2500  # Their covariance takes 50 MB.


def run_fit(
    model: Any,
    data: Dataset,
    options: Options,
    *,
    args: PyTree = None,
    test: Dataset | None = None,
    test_args: PyTree = None,
    progress: Callable[[Progress], bool | None] | None = None,
    y0: PyTree = None,
    observe: Any = None,
    states: Sequence[str] | None = None,
    breaks: Any = None,
    events: Any = None,
) -> Fit:
    parts = {"y0": y0, "observe": observe, "states": states, "breaks": breaks, "events": events}
    monitor = Monitor(progress, options.seconds, journal.active())
    count = len(data) if isinstance(data, Dataset) else 0
    with forgetting(), stoppable(), working_on(options.device, count) as device:
        context = prepare(model, data, options, monitor, args=args, **parts)

        shares = divide(context)

        def record(context: Context, z: np.ndarray, setting: Any = None) -> Fit:
            context = shares.given.place(context) if shares else context
            return _record(context, z, setting, device, args is not None)

        def standing(task: Task, z: np.ndarray, setting: Any) -> Any:
            layout = task.layout
            z = z[: task.size] if task.count == count else layout.expand(z[: layout.head], count)
            fit = record(dataclasses.replace(context, task=task.but(count=count)), z, setting)
            fit.seconds, fit.stopped = monitor.seconds, True
            return store.dump(fit)

        if journal.active() is not None:
            monitor.describe = standing
            # The start of a run shows a change in any code that the model uses.
            rows = [run.columns[:, :2].ravel() for run in context.run(guess_of(context.task))]
            monitor.once(f"the guesses, on the {device}", np.concatenate(rows), lambda: None)
        if test is not None:
            # Before the work, so that a fault in the test data cannot cost a finished fit.
            placed = place(record(context, guess_of(context.task)), test, test_args)[0]
            check_test(placed, options)
            check_new_data(context.task.layout, data, placed.data, options.warmup)
        physics, best, learned = _optimise(context, shares)
        monitor.reached(best.context.task, best.unknowns, best.setting)
        baseline = learned and record(physics.context, physics.unknowns, physics.setting)
        fit = record(best.context, best.unknowns, best.setting)
        runs = best.context.run(best.unknowns)
        if not any(run.ok.any() for run in runs):
            status = Status(int(runs[0].solution.status[0]))
            raise UdeError(
                "No trajectory could be solved from any start "
                f"({status if status else 'an observable is not finite'}). Check the guesses, the "
                "initial values and the signs in the equations, and bound what must stay positive."
            )
        solution = runs[0].solution
        fit.engine, fit.reason, fit.method = solution.engine, solution.reason, solution.method
        given = best._replace(context=shares.given.place(best.context)) if shares else best
        add_scores(fit, baseline, learned, given, test, test_args)
        fit.train = overall(fit.train) if shares and shares.apart else fit.train
        if not callable(options.loss) and not monitor.stopped:
            if (part := _for_intervals(best, learned)) is None:
                fit.notes.append("The problem is too large for intervals and bands to be computed.")
            else:
                add_uncertainty(fit, *part)
    fit.history, fit.stopped, fit.seconds = monitor.history, monitor.stopped, monitor.seconds
    if fit.stopped:
        fit.notes.insert(0, "The fit was stopped early. This is the best that it had found.")
    return fit


def _optimise(context: Context, shares: Shares | None) -> tuple[Optimum, Optimum, Learned | None]:
    """The physics alone, the whole model, and how its networks were trained."""
    options, layout = context.options, context.task.layout
    context = briefly(shares) if shares else context
    if callable(options.loss):
        # Least squares finds the way, and the user's stages then work on the user's loss.
        usual = dataclasses.replace(context.options, optimizer=None, steps=None, finish="auto")
        context = dataclasses.replace(context, options=usual)
    learning = layout.shared > layout.physical
    physics = _physics_alone(context, learning)
    best, learned = learn(physics) if learning else (physics, None)
    if shares and not best.objective.nodes:
        return physics, on_all_shares(best, learned, shares, options), learned
    return physics, minimise_own_loss(best, options) if callable(options.loss) else best, learned


def _physics_alone(context: Context, learning: bool) -> Optimum:
    context = context.with_task(layout=context.task.layout.switched(False))
    context = scale_states(context, informed_guess(context))
    return fit_physics(scale_zero_guesses(context), final=not learning)


def _for_intervals(best: Optimum, learned: Learned | None) -> Optimum | None:
    """On as many trajectories as a Jacobian can afford: a sample of many shows their curvature."""
    context, layout = best.context, best.context.task.layout
    if learned is None or best.objective.nodes:
        return best
    most = int(_INTERVALS / (learned.work * layout.shared)) * (layout.shared <= _MOST_UNKNOWNS)
    if most >= context.task.count:
        return best
    # Bands alone are not worth a large fit's time.
    if layout.own or not layout.physical or most < 32:
        return None
    part = context.subset(context.sample(min(most, 512)))
    share = best.setting.share * part.data.points / context.data.points
    return Optimum(
        part, Objective(part.task, part.monitor), best.z, best.setting._replace(share=share)
    )


def _record(context: Context, z: np.ndarray, setting: Any, device: str, keep_args: bool) -> Fit:
    task, options, layout = context.task, context.options, context.task.layout
    z = z.copy()
    if layout.own:
        pooled = layout.each(lambda slot: slot.pool)[layout.shared :]
        middle = np.median(z[layout.head :].reshape(task.count, -1), axis=0)
        z[layout.shared : layout.head] = np.where(pooled, z[layout.shared : layout.head], middle)
    low, high = (layout.expand(layout.each(lambda s, i=i: s.bounds[i]), task.count) for i in (0, 1))
    reached = [z <= layout.bounds(task.count)[0], z >= layout.bounds(task.count)[1]]
    return Fit(
        task=task.but(batches=()),
        values=np.select(reached, [low, high], layout.to_values(z)),
        weight=task.loss.first_weight if setting is None else setting.weight,
        pool=np.zeros(layout.own) if setting is None else setting.pool,
        ids=context.data.ids,
        inputs=tuple(context.data.inputs),
        args=context.args if keep_args else None,
        chosen_solver=(options.method, options.max_steps),
        loss="custom" if callable(options.loss) else options.loss,
        seed=int(options.seed),
        device=device,
    )
