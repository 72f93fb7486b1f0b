"""Lowers the default `atol` of a state that is observed below it, as through log(x) or x/y."""

import dataclasses

import numpy as np

from ude.fitting.context import Context
from ude.fitting.programs import Run

_FAINT = 1e4  # absolute tolerances, below which a state's error is no small share of it
_FINER, _ROUNDS, _LEAST = 1e-6, 4, 1e-35
_MATERIAL = 1e-3  # of a residual, whose unit is a tenth of its column's spread


def with_finer_atol(context: Context, z: np.ndarray) -> Context | None:
    """None unless the tolerance changes what is predicted at `z`."""
    if context.options.atol is not None or context.options.dt:
        return None
    found, runs = None, context.run(z)
    for _ in range(_ROUNDS):
        solver = context.task.solver
        faint = np.any([_faint(run, solver.atol) for run in runs], axis=0)
        if not faint.any():
            break
        atol = np.where(faint, np.clip(_FINER * solver.atol, _LEAST, solver.atol), solver.atol)
        finer = context.with_task(solver=dataclasses.replace(solver, atol=atol))
        others = finer.run(z)
        if not any(map(_is_better, others, runs)):
            break
        found, context, runs = finer, finer, others
    return found


def _faint(run: Run, atol: np.ndarray) -> np.ndarray:
    sizes = np.abs(run.solution.ys[run.seen.any(axis=-1)])
    return ((sizes > 0) & (sizes < _FAINT * atol)).any(axis=0)


def _is_better(new: Run, old: Run) -> bool:
    moved = np.abs(new.residuals - old.residuals)[new.ok] > _MATERIAL
    return new.ok.sum() >= old.ok.sum() and bool(moved.any())
