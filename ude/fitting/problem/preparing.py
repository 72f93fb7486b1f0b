"""Builds a task from a model and its data, and warns of what may not be as its user meant."""

import warnings
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import PyTree

from ude.core.control import default_tolerances
from ude.core.errors import InputError, UdeWarning
from ude.core.mass import mass_of
from ude.data.dataset import Dataset
from ude.data.first import check_first_observations, check_same_start
from ude.fitting.likelihoods import make_loss, spread_of
from ude.fitting.options import Options
from ude.fitting.problem.forward import P
from ude.fitting.problem.objective import Objective
from ude.fitting.problem.parameter_layout import Layout, knee, make_layout
from ude.fitting.problem.planning import make_system, trajectory_args
from ude.fitting.problem.regularisation import first_setting
from ude.fitting.problem.system import ravel
from ude.fitting.problem.task import Solver, Task
from ude.fitting.problem.tolerances import step_limit
from ude.fitting.problem.transitions import check_paths

STOPPED = "The fit was stopped early. This is the best that it had found."


def warn_of_interrupt() -> None:
    message = "A fit was interrupted, and ends with the best that it had found."
    warnings.warn(message, UdeWarning, stacklevel=3)


def check_starts(layout: Layout, data: Dataset) -> None:
    plan = layout.system.plan
    starts = {s: c for s, c in zip(plan.states, plan.from_data, strict=True) if c is not None}
    check_first_observations(data, plan.states, starts)


def check_new_data(layout: Layout, fitted: Dataset, new: Dataset, warmup: int) -> None:
    """`new` has the fitted columns."""
    check_starts(layout, new)
    estimated = [layout.system.plan.states[i] for i in np.unique(layout.initial_states()) if i >= 0]
    check_same_start([] if warmup else estimated, fitted, new)


def check_inputs_reach(data: Dataset, later: Dataset) -> None:
    """`later` is `data` at other times."""
    for name, signals in data.inputs.items():
        for signal, old, new in zip(signals, data.ts, later.ts, strict=True):
            if new[-1] > max(old[-1], last := np.asarray(signal.ts)[-1]):
                message = (
                    f"The input {name} is given up to {last:g}, but needed up to {new[-1]:g}. "
                    "It keeps its last value. To change that, predict on data that goes on."
                )
                warnings.warn(message, UdeWarning, stacklevel=3)
                break


def find_unknowns(
    model: Any, data: Dataset, args: PyTree, loss: Any, /, **parts: Any
) -> tuple[Layout, PyTree]:
    """Their layout, and `args` with a row for each trajectory.

    `parts` are `y0`, `observe`, `states`, `breaks`, `events` and `mass`, as `fit` takes them.
    """
    if not isinstance(data, Dataset):
        raise InputError(
            f"data must be a ude.Dataset, not a {type(data).__name__}. Use ude.read_data(...) for "
            "a file or a DataFrame, or ude.Dataset(ts, ys) for arrays."
        )
    if not data.points:
        raise InputError("The data holds no observation to fit.")
    args = trajectory_args(args, data)
    layout = make_layout(make_system(model, data, args, loss, **parts))
    if all(slot.role == "noise" for slot in layout.slots):
        raise InputError(
            "The model has nothing to estimate. Python numbers stay fixed: write an unknown as "
            "ude.Parameter(guess) or a floating array in an Equinox module, or give it a guess in "
            "a config."
        )
    check_starts(layout, data)
    return layout, args


def make_task(layout: Layout, data: Dataset, options: Options) -> Task:
    """With a first loss and solver, in this data's units."""
    loss = make_loss(options.loss, data, layout.system.plan.noise)
    if loss.likelihood.stepwise:
        check_paths(layout, data)
    n = len(layout.system.plan.states)
    sizes = [spread_of(y[np.isfinite(y)]) for y in np.concatenate(data.ys).T]
    spread = np.full(n, min(sizes))
    rtol, atol = default_tolerances(np.dtype(options.precision))
    events = [np.size(e.ts) for each in (*data.inputs.values(), *data.doses.values()) for e in each]
    limit = step_limit(2000 + 4 * max(events, default=0) * (len(data.inputs) + len(data.doses)))
    constrained = layout.system.plan.mass and len(mass_of(layout.system.plan.mass).left)
    solver = Solver(
        method=options.method or ("rodas5p" if constrained else "tsit5"),
        rtol=np.array(rtol if options.rtol is None else options.rtol, float),
        atol=atol * spread if options.atol is None else _per_state(options.atol, n),
        dt=options.dt,
        max_steps=options.max_steps or (None if options.dt else limit),
        engine=options.engine,
        precision=options.precision,
        max_events=options.max_events,
    )
    return Task(layout, (), loss, solver, spread, len(data))


def _per_state(atol: Any, n: int) -> np.ndarray:
    values = np.asarray(ravel(atol), float)
    if values.size not in (1, n):
        raise InputError(f"atol must be one number, or one for each of {n} states.")
    return np.broadcast_to(values, n).copy()


def guess_of(task: Task) -> np.ndarray:
    """The physical guesses, with all weights at zero so that the physics acts alone."""
    head = task.layout.from_values(task.layout.guess())
    head[task.layout.weights] = 0.0
    return task.layout.expand(head, task.count)


def scale_zero_guesses(problem: P) -> P:
    """A guess of zero has no size, so it takes the one at which it starts to move the fit."""
    layout = problem.task.layout
    zero = (layout.guess() == 0) & (layout.each(lambda slot: slot.role) != "weight")
    if not zero.any():
        return problem
    few = problem.subset(problem.sample(32))
    objective = Objective(few.task, problem.monitor, weights=False, tied=True)
    curvature = objective(guess_of(few.task), first_setting(few.task)).curvature.diagonal()
    with np.errstate(all="ignore"):
        size = layout.unit * 10 / np.sqrt(curvature[: layout.head] / objective.points)
    size = np.minimum(size, layout.each(lambda slot: slot.bounds[1] - slot.bounds[0]))
    usable = zero & np.isfinite(size) & (size > 0) & (curvature[: layout.head] > 0)
    unit = np.where(usable, size * layout.each(knee), layout.unit)
    return problem.with_task(layout=eqx.tree_at(lambda layout: layout.unit, layout, unit))
