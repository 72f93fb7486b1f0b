"""The compiled programs behind every stage: a run, its Jacobian, and the cost's gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ude.core.compiled import compiled
from ude.fitting.likelihoods import WORST, own_cost
from ude.fitting.problem.batches import Batch
from ude.fitting.problem.regularisation import Regulariser, Setting
from ude.fitting.problem.task import Task, costs, residuals, scoring, simulate, split
from ude.optim import collectives
from ude.optim.monitor import Monitor

GOOD, FAIR = 10.0, 50.0
"""The `misfit` of a close fit and of a fair one: percentages of the variance left unexplained."""


class Run(NamedTuple):
    """One free run of a batch, on the host."""

    columns: np.ndarray
    """NaN where the solve did not reach."""
    residuals: np.ndarray
    seen: np.ndarray
    ok: np.ndarray
    start: np.ndarray
    solution: Any
    noise: Any = None
    derived: Any = None


@compiled
def _run(task: Task, batch: Batch, shared: Array, local: Array, weight: Any, derived: bool) -> Any:
    paths = simulate(task, batch, shared, local, derived=derived)
    columns = jnp.where(paths.solved[..., None], paths.columns, jnp.nan)
    further = {name: jnp.where(paths.solved, x, jnp.nan) for name, x in paths.derived.items()}
    r = residuals(task, batch, paths, weight)
    return columns, r, paths.seen, paths.ok, paths.start, paths.solution, paths.noise, further


def run(
    task: Task, z: np.ndarray, weight: np.ndarray, monitor: Monitor, derived: bool = False
) -> list[Run]:
    runs, bare = [], task.but(batches=())
    for batch in task.batches:
        with monitor.running(("run", *signature(task, batch))):
            shared, local = split(task, batch, z, np)
            runs.append(Run(*jax.device_get(_run(bare, batch, shared, local, weight, derived))))
    return runs


def signature(task: Task, batch: Batch) -> tuple[Any, ...]:
    """What a program is compiled anew for."""
    return batch.ts.shape, task.solver.max_steps, str(task.solver.method), task.loss.exact


@compiled
def linearise(
    task: Task, batch: Batch, starts: tuple[Any, ...], basis: Any
) -> tuple[tuple[Array, Array], tuple[Array, Array], tuple[Array, Array]]:
    """For many starts at once: the residuals and end states, their slopes along `basis`, and each
    piece's success and cost.

    A direction moves the same local coordinate of every piece, since no piece feels another's.
    """

    def one(shared: Array, local: Array, weight: Array, horizon: Array) -> Any:
        def outputs(step: Array) -> Any:
            n = len(shared)
            paths = simulate(task, batch, shared + step[:n], local + step[n:], horizon)
            end = jnp.where(paths.ok[:, None], paths.solution.ys[:, -1] / task.spread, 0.0)
            r = (scoring if task.loss.exact else residuals)(task, batch, paths, weight)
            each = (
                costs(task, batch, paths, weight) if task.loss.exact else r.astype(float) ** 2 / 2
            )
            return (r.reshape(len(r), -1), end), (paths.ok, each.sum(axis=(1, 2)))

        def along(direction: Array) -> Any:
            return jax.jvp(outputs, (jnp.zeros_like(direction),), (direction,), has_aux=True)

        return jax.vmap(along, out_axes=(None, -1, None))(basis)

    return jax.vmap(one)(*starts)


def misfit(runs: list[Run]) -> tuple[int, float]:
    """The failed trajectories, then the mean squared residual of the rest. Lower is better."""
    points = sum(int(run.seen[run.ok].sum()) for run in runs)
    total = sum(float((run.residuals**2).sum()) for run in runs)
    return sum(int((~run.ok).sum()) for run in runs), total / points if points else np.inf


def autocorrelation(runs: list[Run]) -> tuple[float, int]:
    """The correlation of successive residuals, and how many pairs it rests on (at least one)."""
    together, apart, pairs = 0.0, 0.0, 0
    for run in runs:
        both = run.seen[:, 1:] & run.seen[:, :-1]
        now, before = run.residuals[:, 1:][both], run.residuals[:, :-1][both]
        together, apart = together + now @ before, apart + (now @ now + before @ before) / 2
        pairs += int(both.sum())
    return float(together / apart) if apart > 0 else 0.0, max(pairs, 1)


class Cost(NamedTuple):
    value: Float[Array, ""]
    """For each point, over the trajectories that were solved."""
    failed: Int[Array, ""]
    lost: Float[Array, ""]
    """The share of the points that belong to failed trajectories."""

    @property
    def charged(self) -> Float[Array, ""]:
        """With a charge for each failed point that is above the cost of any solved one."""
        return self.value + WORST * self.lost


def cost(
    task: Task,
    z: Array,
    setting: Setting,
    key: PRNGKeyArray | None = None,
    batch: int | None = None,
) -> Cost:
    """On all trajectories, or estimated from about `batch` of them drawn with `key`."""
    total, lost, failed = Regulariser(task, jnp).cost(z, setting), 0.0, 0
    points = sum(part.seen.sum() for part in task.batches)
    for index, part in enumerate(task.batches):
        size, share = len(part.piece), 1.0
        if batch is not None and key is not None and batch < task.count:
            drawn = -(-batch * size // task.count)
            part = part.take(jax.random.randint(jax.random.fold_in(key, index), (drawn,), 0, size))
            share = drawn / size
        paths = simulate(task, part, *split(task, part, z), setting.horizon)
        if task.loss.exact:
            total += costs(task, part, paths, setting.weight).sum() / share
        elif task.loss.function is None:
            total += 0.5 * jnp.sum(residuals(task, part, paths, setting.weight) ** 2) / share
        else:
            counted = paths.seen & paths.ok[:, None, None]
            total += own_cost(task.loss.function, paths.columns, part.ys, counted).sum() / share
        lost += jnp.sum(paths.seen & ~paths.ok[:, None, None]) / share
        failed += jnp.sum(~paths.ok)
    return Cost(total / points, jnp.asarray(failed), jnp.asarray(lost / points))


def value_and_grad(task: Task, z: Any, setting: Setting, *draw: Any) -> tuple[Cost, Array]:
    def both(z: Array) -> tuple[Array, Cost]:
        found = cost(task, z, setting, *draw)
        return found.value, found

    gradient, found = jax.grad(both, has_aux=True)(z)
    return found, gradient


def of_all_hosts(slope: tuple[Cost, Any], points: int) -> tuple[Cost, Any]:
    """From this process's cost and gradient, on its `points`, to those of all the data."""
    found, gradient = jax.device_get(slope)
    weighted = [points * part for part in (found.value, found.lost, gradient)]
    points, failed, value, lost, gradient = collectives.total([points, found.failed, *weighted])
    return Cost(value / points, failed, lost / points), gradient / points
