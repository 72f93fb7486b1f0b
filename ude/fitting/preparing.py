"""Builds a task, and sets its scales and its solver from the data."""

import dataclasses
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import PyTree

from ude.core.control import default_tolerances
from ude.core.errors import InputError
from ude.core.solution import Status
from ude.data.dataset import Dataset
from ude.fitting.cautions import check_starts
from ude.fitting.context import Context
from ude.fitting.faint import with_finer_atol
from ude.fitting.losses import LOGARITHMIC, make_loss, spread_of
from ude.fitting.monitor import Monitor
from ude.fitting.objective import Objective
from ude.fitting.options import Options
from ude.fitting.penalty import first_setting
from ude.fitting.planning import make_system, trajectory_args
from ude.fitting.system import ravel
from ude.fitting.task import Solver, Task
from ude.fitting.transitions import check_paths
from ude.fitting.unknowns import Layout, knee, make_layout

_MOST_STEPS = 4**10


def prepare(
    model: Any, data: Dataset, options: Options, monitor: Monitor, *, args: PyTree, **parts: Any
) -> Context:
    """`parts` are `y0`, `observe`, `states`, `breaks` and `events`, as `fit` takes them."""
    if not isinstance(data, Dataset):
        raise InputError(
            f"data must be a ude.Dataset, not a {type(data).__name__}. Use ude.read_data(...) for "
            "a file or a DataFrame, or ude.Dataset(ts, ys) for arrays."
        )
    if not data.points:
        raise InputError("The data holds no observation to fit.")
    args = trajectory_args(args, data)
    layout = make_layout(make_system(model, data, args, **parts))
    if not layout.head:
        raise InputError(
            "The model has nothing to estimate. Python numbers stay fixed: write an unknown as "
            "ude.Parameter(guess) or a floating array in an Equinox module, or give it a guess in "
            "a config."
        )
    check_starts(layout, data)
    return beside(layout, data, args, options, monitor)


def beside(
    layout: Layout, data: Dataset, args: PyTree, options: Options, monitor: Monitor
) -> Context:
    """With a first loss and solver, in this data's units."""
    loss = make_loss(options.loss, data)
    if loss.kind == "transitions":
        check_paths(layout, data)
        options = dataclasses.replace(options, horizon=False, shooting=1)
    n = len(layout.system.plan.states)
    sizes = [spread_of(y[np.isfinite(y)]) for y in np.concatenate(data.ys).T]
    spread = np.full(n, min(sizes))
    rtol, atol = default_tolerances(np.dtype(options.precision))
    events = [np.size(e.ts) for each in (*data.inputs.values(), *data.doses.values()) for e in each]
    limit = _round_up(2000 + 4 * max(events, default=0) * (len(data.inputs) + len(data.doses)))
    solver = Solver(
        method=options.method or "tsit5",
        rtol=np.array(rtol if options.rtol is None else options.rtol, float),
        atol=atol * spread if options.atol is None else _per_state(options.atol, n),
        dt=options.dt,
        max_steps=options.max_steps or (None if options.dt else limit),
        engine=options.engine,
        precision=options.precision,
        max_events=options.max_events,
    )
    task = Task(layout, (), loss, solver, spread, len(data))
    return Context(task, data, args, options, monitor).on(data, args)


def _per_state(atol: Any, n: int) -> np.ndarray:
    values = np.asarray(ravel(atol), float)
    if values.size not in (1, n):
        raise InputError(f"atol must be one number, or one for each of {n} states.")
    return np.broadcast_to(values, n).copy()


def _round_up(steps: float) -> int:
    """A power of four, so that few programs are compiled."""
    return int(min(4 ** np.ceil(np.log2(steps) / 2), _MOST_STEPS))


def guess_of(task: Task) -> np.ndarray:
    """The physical guesses, with all weights at zero so that the physics acts alone."""
    head = task.layout.from_values(task.layout.guess())
    head[task.layout.weights] = 0.0
    return task.layout.expand(head, task.count)


def scale_states(context: Context, z: np.ndarray) -> Context:
    """Measures each state's spread, and sets the default `atol` in proportion to its size.

    So a change of units changes none of the solver's steps.
    """
    task, paths = context.task, context.states(z)
    states = np.nan_to_num(np.concatenate(paths), posinf=0.0, neginf=0.0)
    spread = np.array([spread_of(x, old) for x, old in zip(states.T, task.spread, strict=True)])
    if context.options.atol is not None:
        return context.with_task(spread=spread)
    # One case among millions may start an epidemic, so a small start counts too.
    start = np.nan_to_num(np.median([np.abs(path[0]) for path in paths], axis=0))
    size = np.where(start > 1e-9 * spread, np.clip(start, 1e-4 * spread, spread), spread)
    for column, state in enumerate(task.layout.system.plan.direct):
        if state is not None and task.loss.kind in LOGARITHMIC:
            size[state] = min(size[state], 1e6 * task.loss.floor[column])
    atol = default_tolerances(np.dtype(task.solver.precision))[1] * size
    context = context.with_task(spread=spread, solver=dataclasses.replace(task.solver, atol=atol))
    return with_finer_atol(context, z) or context


def widen_solver(context: Context, z: np.ndarray) -> Context | None:
    """A solver that copes with the model at `z`, or None if the present one does."""
    finer = with_finer_atol(context, z)
    return _with_more_steps(finer or context, z) or finer


def _with_more_steps(context: Context, z: np.ndarray) -> Context | None:
    """A search is fast because it gives up early on wild starts and leaves stiffness aside.

    That must not decide the result, so the limit stays well above what the best point needs.
    """
    options, solver = context.options, context.task.solver
    if options.dt or solver.max_steps is None:
        return None

    def needs(context: Context) -> tuple[int, bool, Any]:
        solutions = [run.solution for run in context.run(z)]
        cut_short = any(np.any(s.status == Status.STEP_LIMIT.value) for s in solutions)
        steps = max(int(s.steps[s.ok].max(initial=1)) for s in solutions)
        return steps, cut_short, solutions

    steps, cut_short, _ = needs(context)
    if not cut_short and 4 * steps <= solver.max_steps:
        return None
    limit = options.max_steps or max(4**8, 16 * solver.max_steps)
    roomy = dataclasses.replace(solver, method=options.method, max_steps=min(limit, _MOST_STEPS))
    steps, _, solutions = needs(context.with_task(solver=roomy))
    method = solver.method
    if options.method is None and any(np.any(s.stiff) for s in solutions):
        # Compiling two methods, as the automatic choice does, is slow on the diffrax engine.
        method = "kvaerno5" if solutions[0].engine == "diffrax" else None
    limit = options.max_steps or max(_round_up(8 * steps), solver.max_steps)
    if (method, limit) == (solver.method, solver.max_steps):
        return None
    return context.with_task(solver=dataclasses.replace(solver, method=method, max_steps=limit))


def scale_zero_guesses(context: Context) -> Context:
    """A guess of zero has no size, so it takes the one at which it starts to move the fit."""
    layout = context.task.layout
    zero = (layout.guess() == 0) & (layout.each(lambda slot: slot.role) != "weight")
    if not zero.any():
        return context
    few = context.subset(context.sample(32))
    objective = Objective(few.task, context.monitor, weights=False, tied=True)
    curvature = objective(guess_of(few.task), first_setting(few.task)).curvature.diagonal()
    with np.errstate(all="ignore"):
        size = layout.unit * 10 / np.sqrt(curvature[: layout.head] / objective.points)
    size = np.minimum(size, layout.each(lambda slot: slot.bounds[1] - slot.bounds[0]))
    usable = zero & np.isfinite(size) & (size > 0) & (curvature[: layout.head] > 0)
    unit = np.where(usable, size * layout.each(knee), layout.unit)
    return context.with_task(layout=eqx.tree_at(lambda layout: layout.unit, layout, unit))
