"""Runs a fit's schedule, and gives the best so far if it is stopped on the way."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import PyTree

from ude.core import compiled
from ude.core.errors import noting
from ude.data.dataset import Dataset
from ude.fitting.devices import stoppable, working_on
from ude.fitting.options import Options
from ude.fitting.problem.inverse import Problem
from ude.fitting.problem.preparing import STOPPED, check_new_data, find_unknowns, guess_of
from ude.fitting.problem.shares import divide
from ude.fitting.problem.task import Task
from ude.fitting.results import store
from ude.fitting.results.predict import place
from ude.fitting.results.record import Fit
from ude.fitting.schedule import SCHEDULE
from ude.fitting.stages.observation_models import check_cells
from ude.fitting.stages.scoring import check_test, record, scored
from ude.fitting.stages.state import FitState
from ude.fitting.stages.stopping import Iterate, best_point, last_point, on_all_data
from ude.optim import journal
from ude.optim.monitor import Monitor, Progress


def run_fit(
    model: Any,
    data: Dataset,
    options: Options,
    *,
    args: PyTree = None,
    test: Dataset | None = None,
    test_args: PyTree = None,
    progress: Callable[[Progress], bool | None] | None = None,
    **parts: Any,
) -> Fit:
    """`parts` are those of `find_unknowns`."""
    monitor = Monitor(progress, options.seconds, journal.active())
    count = len(data) if isinstance(data, Dataset) else 0
    read = [note for each in (data, test) if isinstance(each, Dataset) for note in each.notes]
    with noting(read) as notes, compiled.releasing(), working_on(options.device, count) as device:
        with stoppable():
            layout, rows = find_unknowns(model, data, args, options.loss, **parts)
            problem = Problem.beside(layout, data, rows, options, monitor)
            state = FitState(problem, divide(problem), device, args is not None, test, test_args)
            _check(state)
        # A process that left on its own would keep the others waiting in a collective.
        with contextlib.nullcontext() if state.shares else monitor.until_stopped(), stoppable():
            for stage in SCHEDULE:
                if stage.applies(state):
                    state = stage.run(state)
        if (fit := state.fit) is None:
            parts = {name: x for name, x in parts.items() if name not in ("states", "mass")}
            stored = monitor.inherited
            fit = _stopped(
                state, [store.restore(stored[0], stored[1], model, **parts)] if stored else []
            )
    fit.history, fit.seconds = monitor.history, monitor.seconds
    fit.stopped, fit.interrupted = monitor.stopped, monitor.interrupted
    if fit.stopped:
        fit.notes.insert(0, STOPPED)
    fit.add_notes(notes)
    return fit


def _check(state: FitState) -> None:
    problem, monitor, guess = state.problem, state.problem.monitor, guess_of(state.problem.task)
    if journal.active() is not None:
        monitor.describe = functools.partial(_standing, state)
        # The start of a run shows a change in any code that the model uses.
        rows = [run.columns[:, :2].ravel() for run in problem.run(guess)]
        monitor.once(f"the guesses, on the {state.device}", np.concatenate(rows), lambda: None)
    if problem.task.loss.noise:
        check_cells(problem)
    if state.test is not None:
        # Before the work, so that a fault in the test data cannot cost a finished fit.
        placed = place(record(state, problem, guess), state.test, state.test_args)[0]
        check_test(placed, problem.options)
        check_new_data(problem.task.layout, problem.data, placed.data, problem.options.warmup)


def _standing(state: FitState, task: Task, z: np.ndarray, setting: Any) -> Any:
    """The estimates that a checkpoint shows."""
    fit = record(state, *on_all_data(state.problem, task, z, setting))
    fit.seconds, fit.stopped = state.problem.monitor.seconds, True
    return store.dump(fit)


def _stopped(state: FitState, inherited: Sequence[Fit]) -> Fit:
    """With scores, unless Ctrl-C comes again or came before any progress."""
    problem, monitor, best = state.problem, state.problem.monitor, state.optimum
    ended = Iterate(best.problem, best.unknowns, best.setting) if best and state.final else None
    point = ended or last_point(problem, inherited)
    if monitor.latest or monitor.leaders or not monitor.interrupted:
        with monitor.until_interrupted(), stoppable():
            point = ended or best_point(problem, inherited)
            monitor.ended_at(point.problem.task, point.z, point.setting)
            return scored(state, *point)
    return record(state, *point)
