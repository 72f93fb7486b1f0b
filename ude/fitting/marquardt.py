"""Levenberg-Marquardt within bounds, written so that many starts share each compiled call.

A search is a generator: it yields the point that it wants, and is sent the objective there.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

from ude.fitting.objective import Objective, Quadratic
from ude.fitting.penalty import Setting

T = TypeVar("T")
Search = Generator[tuple[np.ndarray, Setting], Quadratic, T]

_STRIDE = 2.0  # The longest step in any coordinate: a factor of about 7 in a physical value.


class Outcome(NamedTuple):
    point: Quadratic
    converged: bool
    spoiled: np.ndarray | None
    """A better point that could not be taken, because the gradient there is not finite."""


def solve_damped(matrix: Any, damping: Any, right: np.ndarray) -> np.ndarray:
    """`(matrix + diag(damping))^-1 right`, or NaN if that is singular."""
    damping = np.broadcast_to(damping, matrix.shape[:1])
    try:
        if isinstance(matrix, np.ndarray):
            factor = scipy.linalg.cho_factor(matrix + np.diag(damping), check_finite=False)
            return scipy.linalg.cho_solve(factor, right, check_finite=False)
        # Backwards, the few unknowns that touch all the others come last and cause no fill.
        damped = scipy.sparse.csc_array((matrix + scipy.sparse.diags_array(damping))[::-1, ::-1])
        factor = scipy.sparse.linalg.splu(damped, permc_spec="NATURAL", diag_pivot_thresh=0.0)
        return factor.solve(right[::-1].copy())[::-1]
    except (np.linalg.LinAlgError, RuntimeError):
        return np.full(right.shape, np.nan)


def is_smooth(point: Quadratic) -> bool:
    return bool(np.isfinite(point.gradient).all() and np.isfinite(point.curvature.diagonal()).all())


def marquardt(
    objective: Objective,
    z: np.ndarray,
    setting: Setting,
    iterations: int = 100,
    tolerance: float = 1e-6,
    watch: Callable[[list[Quadratic]], bool] | None = None,
    alone: bool = False,
) -> Search[Outcome]:
    """Descends from `z`. After each accepted step, `watch(the points so far)` may end it.

    One that is `alone` in a step of the journal keeps its state there.
    """
    lower, upper, monitor = objective.lower, objective.upper, objective.monitor
    first = np.clip(z, lower, upper), 0, 1, None, None, 2.0, 0, 0
    z, done, accepted, spoiled, damping, growth, calm, refused = (alone and monitor.kept()) or first
    point = yield z, setting
    if not is_smooth(point):
        return Outcome(point, False, point.z)
    trail = [point._replace(curvature=None)] * accepted
    for turn in range(done, iterations):
        z, gradient = point.z, point.gradient
        if alone:
            monitor.keep((z, turn, len(trail), spoiled, damping, growth, calm, refused))
        pinned = ((z <= lower) & (gradient > 0)) | ((z >= upper) & (gradient < 0))
        free = np.flatnonzero(objective.free & ~pinned)
        if not gradient[free].any():
            return Outcome(point, True, None)
        if monitor.should_stop():
            break
        matrix = point.curvature[free][:, free]
        damping = damping or 1e-4 * float(matrix.diagonal().max()) + 1e-300
        step, inertia = np.zeros(len(z)), np.broadcast_to(setting.inertia, len(z))[free]
        for _ in range(200):
            step[free] = solve_damped(matrix, damping * inertia, -gradient[free])
            if np.abs(step).max() <= _STRIDE:
                break
            damping *= 4
        step = np.clip(z + np.nan_to_num(step), lower, upper) - z
        promised = -gradient @ step - 0.5 * step @ (point.curvature @ step)
        trial = yield z + step, setting
        # Trading one failed piece for another would hide the cost of the second.
        better = trial.rank[0] < point.rank[0] or (
            not (trial.failed & ~point.failed).any() and trial.cost < point.cost
        )
        small = abs(promised) <= tolerance * point.cost or np.abs(step).max() < 1e-10
        if better and is_smooth(trial):
            ratio = min((point.cost - trial.cost) / promised, 1.0) if promised > 0 else 0.0
            damping *= max(0.2, 1 - (2 * max(ratio, 0.0) - 1) ** 3)
            calm = calm + 1 if small else 0
            point, growth, refused = trial, 2.0, 0
            trail.append(point._replace(curvature=None))
            if watch is not None and watch(trail):
                break
        else:
            spoiled = trial.z if better else spoiled
            damping, growth, refused, calm = damping * growth, growth * 2, refused + 1, calm + small
        if calm >= 3 or refused >= 10:
            return Outcome(point, True, spoiled)
    return Outcome(point, False, spoiled)


def race(objective: Objective, searches: Sequence[Search[T]], recorded: bool = False) -> list[T]:
    """Runs searches side by side. One that ends gives its place in the batch to the next."""

    def evaluate(requests: list[tuple[np.ndarray, Setting]]) -> list[Quadratic]:
        if not recorded:
            return objective.many(requests)
        found = objective.monitor.call(requests[0][0], lambda: objective.many(requests))
        return list(map(Quadratic._make, found))

    results: dict[int, T] = {}
    waiting, asking = list(enumerate(searches))[::-1], {}
    while waiting or asking:
        while waiting and len(asking) < objective.width:
            i, search = waiting.pop()
            asking[i] = next(search)
        for i, answer in zip(list(asking), evaluate(list(asking.values())), strict=True):
            try:
                asking[i] = searches[i].send(answer)
            except StopIteration as end:
                results[i] = end.value
                del asking[i]
    return [results[i] for i in range(len(searches))]


def minimise(
    objective: Objective,
    z: np.ndarray,
    setting: Setting,
    stage: str | None = None,
    iterations: int = 100,
    tolerance: float = 1e-6,
) -> Outcome:
    """One descent, reported as `stage`."""
    monitor, point = objective.monitor, None

    def report(trail: list[Quadratic]) -> bool:
        if stage is not None:
            monitor.reached(objective.task, trail[-1].z, setting)
            monitor.report(stage, len(trail) - 1, None, trail[-1].cost / objective.points)
        return False

    def work() -> tuple[Any, ...]:
        nonlocal point
        search = marquardt(objective, z, setting, iterations, tolerance, report, alone=True)
        point, converged, spoiled = race(objective, [search])[0]
        return point.z, converged, spoiled

    end, converged, spoiled = monitor.once("Levenberg-Marquardt", z, work)
    # The curvature is too large to record, so a resumed fit finds it again.
    return Outcome(point or objective.many([(end, setting)])[0], converged, spoiled)
