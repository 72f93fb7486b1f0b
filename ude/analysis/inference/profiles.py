"""Profile likelihoods (Raue and others, 2009): the best fit at each value of one parameter.

A walk goes out from an optimum along one coordinate, and refits all the others at each step. The
walks of all parameters, both ways, share each compiled call.
"""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ude.analysis.inference.target import Target, polished
from ude.core.errors import UdeError
from ude.fitting.results.covariance import Z95
from ude.optim.levenberg_marquardt import Damping, LevenbergMarquardt, Quadratic
from ude.optim.monitor import Monitor
from ude.optim.multistart import race

THRESHOLD = Z95**2 / 2
"""The loss in log-likelihood at the ends of a 95 % interval."""
_STRIDE = 0.45  # The rise in the root of twice that loss that a step aims at.
_FARTHEST = 12.0  # Along a coordinate: five decades, if it is a log.
_MOST_POINTS = 40


class Profile(NamedTuple):
    values: np.ndarray
    losses: np.ndarray
    """In log-likelihood, against the best point of all the profiles."""
    branches: np.ndarray
    """The optimum that each point was reached from."""
    estimate: float
    interval: list[float | None]
    """An end is None where the data set none before a bound, or within reach."""


def _walk(
    target: Target, best: Quadratic, i: int, side: int, monitor: Monitor
) -> Generator[Any, Quadratic, list[Quadratic]]:
    free = np.arange(len(best.z)) != i
    method = LevenbergMarquardt(
        target.lower,
        target.upper,
        free,
        iterations=40,
        atol=2e-3,
        patience=2,
        damping=Damping(first=1e-2, share=1e-9),
        secant_below=0.5,
    )
    column = np.linalg.solve(best.curvature + 1e-2 * np.eye(len(free)), 1.0 * ~free)
    along, step = side * column / column[i], min(_STRIDE * np.sqrt(column[i]), 0.5)
    found, least = [best], 1e-3 * step
    edge = target.upper[i] if side > 0 else target.lower[i]
    while len(found) < _MOST_POINTS and found[-1].z[i] != edge and not monitor.should_stop():
        last = found[-1]
        # The others are extrapolated, but not further than a local model can be trusted.
        start = last.z + np.where(free, np.clip(step * along, -1, 1), step * side)
        point = (yield from method.search(method.init(start), None, lambda _: False)).point
        rise = _root(point.cost - best.cost) - _root(last.cost - best.cost)
        if not rise < 2.2 * _STRIDE and step > least:
            step /= 2
            continue
        if not np.isfinite(point.cost):
            break
        found.append(point)
        along = (point.z - last.z) / abs(point.z[i] - last.z[i])
        step = min(step * np.clip(_STRIDE / max(abs(rise), 1e-9), 0.6, 2.0), 2.0)
        if point.cost - best.cost > THRESHOLD + 0.7 or abs(point.z[i] - best.z[i]) > _FARTHEST:
            break
    return found


def _root(loss: Any) -> Any:
    return np.sqrt(2 * np.maximum(loss, 0))


def run_profiles(
    target: Target, names: Sequence[str], monitor: Monitor
) -> tuple[dict[str, Profile], float]:
    """With the gain in log-likelihood of the best point that a walk met."""
    width = target.width(2 * len(names))
    with monitor.running("curvature"):
        modes = [polished(target, x, monitor) for x in (target.start, *target.others)]
    if not np.isfinite(modes[0].cost):
        raise UdeError("The fit has no likelihood at its estimates, so it has no profile.")
    modes = [mode for mode in modes if mode.cost < modes[0].cost + THRESHOLD]
    walks = [(n, k, side) for n in names for k in range(len(modes)) for side in (-1, 1)]
    ended: list[Any] = []
    monitor.report("profiles", 0, len(walks), np.nan)

    def counted(name: str, k: int, side: int) -> Generator[Any, Quadratic, list[Quadratic]]:
        ended.append((yield from _walk(target, modes[k], target.profiled[name], side, monitor)))
        monitor.report("profiles", len(ended), len(walks), np.nan)
        return ended[-1]

    def evaluate(asked: list[Any]) -> list[Quadratic]:
        return target.quadratics([state.trial for state, _ in asked])

    paths = dict(zip(walks, race([counted(*walk) for walk in walks], evaluate, width), strict=True))
    if monitor.stopped:
        raise UdeError("The profiles were stopped before they ended.")
    least, found = min(point.cost for path in paths.values() for point in path), {}
    evaluated = jax.jit(lambda x: target.values(x, jax.numpy.zeros(target.latent)))
    for name in names:
        i, values, losses, branches, ends = target.profiled[name], [], [], [], []

        def value(coordinate: float, name: str = name, i: int = i) -> float:
            return float(
                evaluated(np.where(np.arange(len(target.start)) == i, coordinate, target.start))[
                    name
                ]
            )

        for k in range(len(modes)):
            path = [*paths[name, k, -1][::-1], *paths[name, k, 1][1:]]
            x, loss = np.array([p.z[i] for p in path]), np.array([p.cost - least for p in path])
            values, losses, branches = (
                [*values, *map(value, x)],
                [*losses, *loss],
                [*branches, *[k] * len(x)],
            )
            if len(inside := np.flatnonzero(loss <= THRESHOLD)):
                ends.append([_crossing(x, loss, inside[0], -1), _crossing(x, loss, inside[-1], 1)])
        reach = (np.min(ends, axis=0)[0], np.max(ends, axis=0)[1]) if ends else (np.nan, np.nan)
        interval = [value(end) if np.isfinite(end) else None for end in reach]
        arrays = (np.array(each) for each in (values, losses, branches))
        found[name] = Profile(*arrays, value(modes[0].z[i]), interval)  # pyright: ignore[reportCallIssue]
    return found, modes[0].cost - least


def _crossing(x: np.ndarray, loss: np.ndarray, last: int, side: int) -> float:
    """The root of the loss is nearly straight, so that is what is interpolated."""
    if not 0 <= last + side < len(x):
        return side * np.inf
    pair = [last, last + side]
    return float(np.interp(Z95, _root(loss[pair]), x[pair]))
