"""Direct collocation: the states are unknowns too, and the equations are residuals.

A wrong guess makes a solve drift out of step with an oscillating record, or blow up. Here the
states follow the data from the outset, and a growing penalty enforces the equations by degrees, as
in generalised profiling (Ramsay, Hooker, Campbell and Cao, 2007).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Bool, Float, Int, PyTree

from ude.core.compiled import compiled
from ude.core.errors import InputError
from ude.fitting.problem.batches import _signal
from ude.fitting.problem.inverse import Problem
from ude.fitting.problem.least_squares import minimise
from ude.fitting.problem.objective import on_device
from ude.fitting.problem.programs import GOOD
from ude.fitting.problem.regularisation import Setting, first_setting
from ude.fitting.problem.task import Task, cast
from ude.fitting.stages.starts import informed_guess, measured_starts, observed_rows
from ude.optim.levenberg_marquardt import Quadratic

_NODES = 3000  # Gaps between samples are divided until there are about this many, or into four.
_MOST_NODES = 20_000


class Mesh(NamedTuple):
    """The nodes of all trajectories, one after another. Replicates have a node each."""

    trajectory: Int[np.ndarray, " k"]
    opens: Bool[np.ndarray, " k"]
    t: Float[np.ndarray, " k"]
    gap: Float[np.ndarray, " k"]
    """To the next node."""
    link: Float[np.ndarray, " k"]
    """The weight of the equations across that gap: 0 at a trajectory's end, and across a dose."""
    ys: Float[np.ndarray, "k c"]
    inputs: dict[str, Float[np.ndarray, "k 2"]]
    """At the node, and in the middle of its gap."""
    first: Float[np.ndarray, "k c"]
    args: PyTree


def make_mesh(problem: Problem) -> Mesh:
    """Of a very long record, only the beginning."""
    data = problem.data
    parts = int(np.clip(_NODES / sum(map(len, data.ts)), 1, 4))
    rows = max(_MOST_NODES // len(data), 2)
    each = [_one(problem, i, parts, rows) for i in range(len(data))]
    mesh = jax.tree.map(lambda *arrays: np.concatenate(arrays), *each)
    first, args = jax.tree.map(lambda a: a[mesh.trajectory], (data.first, problem.args))
    return mesh._replace(first=np.nan_to_num(first), args=args)


def _one(problem: Problem, i: int, parts: int, rows: int) -> Mesh:
    data = problem.data
    rows = min(rows, np.flatnonzero(np.isfinite(data.ys[i]).any(axis=1)).max(initial=0) + 1)
    times, seen = data.ts[i][:rows], data.ys[i][:rows]
    if data.t0[i] < times[0]:
        times, seen = np.r_[data.t0[i], times], np.vstack([np.nan * seen[:1], seen])
    places = np.arange((len(times) - 1) * parts + 1) / parts
    t = np.interp(places, np.arange(len(times)), times)
    ys = np.full((len(t), seen.shape[1]), np.nan)
    ys[::parts] = seen
    gap, link = np.diff(t, append=t[-1]), np.r_[np.full(len(t) - 1, np.sqrt(parts)), 0.0]
    for doses in data.doses.values():
        when = np.sort(doses[i].ts)
        link[np.searchsorted(when, t) < np.searchsorted(when, t + gap, "right")] = 0.0
    both = np.stack([t, t + gap / 2], axis=1)
    inputs = {name: _signal(signals[i], both) for name, signals in data.inputs.items()}
    later: Any = None
    return Mesh(np.full(len(t), i), places == 0, t, gap, link, ys, inputs, later, later)


_LINKS = (3.0, 30.0, 300.0)  # Weights of a defect of one spread. That of an observation is 10.
_FEWEST_ROWS = 12


class Collocated(NamedTuple):
    z: np.ndarray
    states: list[np.ndarray]
    """For each trajectory, at its rows."""
    close: bool
    """Whether the states both follow the data and obey the equations."""


def collocated(problem: Problem, starts: Sequence[np.ndarray]) -> Collocated | None:
    """The best of `starts`, each moved to suit the equations along the data. A close one ends it.

    Only physical values move. The result is None if the stage is off, or does not suit the fit.
    """
    if not _suits(problem):
        return None
    layout, mesh, setting = problem.task.layout, make_mesh(problem), first_setting(problem.task)
    defects: Any = _Defects(problem, mesh)
    least, found = np.inf, None
    for number, z in enumerate(starts, 1):
        z, misfit = np.r_[z[: layout.head], defects.first_nodes(z).ravel()], np.inf
        for link in _LINKS:
            point = minimise(defects, z, setting._replace(link=link), None, 40, 1e-4).point
            z, misfit = point.z, 2 * point.cost / max(np.isfinite(mesh.ys).sum(), 1)
            if not misfit < least:  # A firmer link can only raise it.
                break
        least, found = (misfit, z) if misfit < least else (least, found)
        if found is not None:
            problem.monitor.reached(problem.task, _unpack(problem, mesh, found)[0], setting)
        problem.monitor.report("collocation", number, None, least / 2)
        if least < GOOD or problem.monitor.should_stop():
            break
    return None if found is None else Collocated(*_unpack(problem, mesh, found), least < GOOD)


def collocated_guess(problem: Problem) -> np.ndarray:
    """The stage's answer from the guesses alone. Of a large ensemble it sees a sample."""
    task, few = problem.task, problem.subset(problem.sample(32))
    if (found := collocated(few, [informed_guess(few)])) is None:
        return informed_guess(problem)
    if few is problem:
        return found.z
    measured = measured_starts(problem)
    typical = task.layout.expand(found.z[: task.layout.head], task.count)
    return np.where(np.isnan(measured), typical, measured)


def _suits(problem: Problem) -> bool:
    wanted, task = problem.options.collocation, problem.task
    system = task.layout.system
    plain = not (system.triggers or system.plan.mass or system.plan.has_memory)
    plain = plain and not problem.data.regressors
    if not plain or task.loss.likelihood.stepwise or problem.data.has_regimen:
        if wanted:
            raise InputError(
                "collocation needs smooth paths of an ordinary equation, which events, delays, a "
                "mass matrix, integrals, regressors, a dosing record with more than boluses, "
                'and the loss "transitions" rule out.'
            )
        return False
    return observed_rows(problem) >= _FEWEST_ROWS if wanted is None else wanted


def _unpack(problem: Problem, mesh: Mesh, found: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    task, layout = problem.task, problem.task.layout
    nodes = found[layout.head :].reshape(-1, len(task.spread)) * task.spread
    # An estimated initial value is what the states begin with.
    values = np.tile(layout.to_values(found[: layout.head]), (task.count, 1))
    states = layout.initial_states()
    values[:, states >= 0] = nodes[mesh.opens][:, states[states >= 0]]
    z = layout.from_values(np.r_[np.median(values, axis=0), values[:, layout.shared :].ravel()])
    paths = []
    for i, t in enumerate(problem.data.ts):
        own = mesh.trajectory == i
        paths.append(np.stack([np.interp(t, mesh.t[own], y) for y in nodes[own].T], axis=1))
    return np.clip(z, *layout.bounds(task.count)), paths


def _system(task: Task, head: Array) -> Any:
    """Every trajectory has the typical values of the per-trajectory unknowns."""
    layout = task.layout
    arrays = layout.arrays(head[: layout.shared], False, head.dtype)
    return cast(
        layout.fill(arrays | layout.arrays(head[layout.shared :], True, head.dtype)), head.dtype
    )


@compiled
def _linearise(task: Task, mesh: Mesh, head: Any, pairs: Any, moving: Any, setting: Setting) -> Any:
    """At each node, its residuals and their slopes in the head, in itself and in the next node."""
    estimated = np.isin(np.arange(len(task.spread)), task.layout.initial_states())
    given = ~estimated & np.array([c is None for c in task.layout.system.plan.from_data])

    def residuals(change: Array, pair: Array, node: Mesh) -> tuple[Array, Array]:
        system, (y, after) = _system(task, head.at[moving].add(change)), pair * task.spread

        def third(place: int) -> Any:
            inputs = {name: values[place] for name, values in node.inputs.items()}
            return (node.args, inputs) if inputs else node.args

        seen, observed = ~jnp.isnan(node.ys), jnp.nan_to_num(node.ys, nan=1.0)
        columns = jnp.where(seen, system.observe(node.t, y, third(0)), observed)
        misfit = jnp.where(
            seen, task.loss.residuals(columns, observed, jnp.asarray(setting.weight)), 0.0
        )
        # The midpoint rule is linear in a parameter wherever the model is, which leaves few minima.
        rate = system.rate(node.t + node.gap / 2, (y + after) / 2, third(1))
        defect = jnp.where(node.link > 0, node.link * (after - y - node.gap * rate), 0.0)
        start = y - system.initial(node.args, node.first, node.trajectory)
        gaps = jnp.stack([defect, jnp.where(node.opens & given, start, 0.0)]) / task.spread
        found = jnp.concatenate([misfit, setting.link * gaps.ravel()])
        return found, found

    slopes = jax.jacfwd(residuals, (0, 1), has_aux=True)
    return jax.vmap(slopes, (None, 0, 0))(jnp.zeros(len(moving)), pairs, mesh)


class _Defects:
    """As an `Objective`, of the head and then the nodes. Its curvature is banded, with a border."""

    def __init__(self, problem: Problem, mesh: Mesh) -> None:
        task, layout = problem.task, problem.task.layout
        self.task, self.mesh, self.monitor = task, mesh, problem.monitor
        self._bare, self._mesh = on_device((task.but(batches=()), mesh))
        free = np.full(len(mesh.t) * len(task.spread), np.inf)
        low, high = (bound[: layout.head] for bound in layout.bounds(task.count))
        self.lower, self.upper = np.r_[low, -free], np.r_[high, free]
        self.free = np.r_[layout.initial_states() < 0, free > 0]
        self.free[layout.weights] = False

    def first_nodes(self, z: np.ndarray) -> np.ndarray:
        """An observed state joins its samples, and a hidden one stays at its initial value."""
        task, mesh = self.task, self.mesh
        system, plan = _system(task, jnp.asarray(z[: task.layout.head])), task.layout.system.plan
        nodes = np.array(jax.vmap(system.initial)(mesh.args, mesh.first, mesh.trajectory))
        for own in np.split(np.arange(len(nodes)), np.flatnonzero(mesh.opens)[1:]):
            for column, state in enumerate(plan.direct):
                seen = own[np.isfinite(mesh.ys[own, column])]
                if state is not None and len(seen):
                    nodes[own, state] = np.interp(mesh.t[own], mesh.t[seen], mesh.ys[seen, column])
        return nodes / task.spread

    @np.errstate(all="ignore")
    def many(self, requests: Sequence[tuple[np.ndarray, Setting]]) -> list[Quadratic]:
        ((z, setting),) = requests
        p, n = self.task.layout.head, len(self.task.spread)
        nodes, moving = z[p:].reshape(-1, n), np.flatnonzero(self.free[:p])
        pairs = np.stack([nodes, np.vstack([nodes[1:], nodes[-1:]])], axis=1)
        traced = setting._replace(link=np.array(setting.link), horizon=None)
        with self.monitor.running(("defects", pairs.shape, len(moving))):
            (some, local), r = jax.device_get(
                _linearise(self._bare, self._mesh, z[:p], pairs, moving, traced)
            )
        common = np.zeros((r.size, p))
        common[:, moving] = some.reshape(r.size, -1)
        # The last node has no next one, and so no slope in it.
        columns = (np.arange(len(r))[:, None] * n + np.arange(2 * n)).clip(max=nodes.size - 1)
        places = np.repeat(columns, r.shape[1], axis=0).ravel(), np.arange(r.size + 1) * 2 * n
        band = scipy.sparse.csr_array((local.ravel(), *places), shape=(r.size, nodes.size))
        border, corner = band.T @ common, common.T @ common
        curvature = scipy.sparse.block_array(
            [[corner, border.T], [border, band.T @ band]], format="csc"
        )
        gradient = np.r_[r.ravel() @ common, band.T @ r.ravel()]
        cost = np.nan_to_num(np.sum(r * r) / 2, nan=np.inf)
        return [Quadratic(z, float(cost), gradient, curvature)]
