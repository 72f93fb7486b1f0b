"""A system beside its data: the pure functions that every optimiser is built on."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ude.core.forcing import Input
from ude.core.solution import Solution
from ude.fitting.distributions import Cells
from ude.fitting.likelihoods import Loss
from ude.fitting.problem.batches import Batch
from ude.fitting.problem.parameter_layout import Layout
from ude.fitting.problem.regimen import joined, solve_regimen
from ude.fitting.problem.system import System, with_regressors
from ude.solving.solve import solve_ensemble


class Solver(eqx.Module):
    method: Any
    rtol: Float[np.ndarray, ""]
    atol: Float[np.ndarray, " n"]
    dt: float | None
    max_steps: int | None
    engine: Any
    precision: str
    max_events: int | None = None


class Task(eqx.Module):
    layout: Layout
    batches: tuple[Batch, ...]
    loss: Loss
    solver: Solver
    spread: Float[np.ndarray, " n"]
    """Each state's spread, which is the unit of a shooting node."""
    count: int = eqx.field(static=True)
    """Trajectories."""

    @property
    def size(self) -> int:
        return self.layout.head + self.count * self.layout.per_trajectory

    def but(self, **changes: Any) -> "Task":
        return dataclasses.replace(self, **changes)


class Paths(NamedTuple):
    columns: Float[Array, "k t c"]
    """Meaningless in rows that are not `solved`."""
    solved: Bool[Array, "k t"]
    seen: Bool[Array, "k t c"]
    """The observations within the horizon."""
    ok: Bool[Array, " k"]
    start: Float[Array, "k n"]
    solution: Solution
    noise: Float[Array, "k t c 2"] | None
    """As `System.noise`, if the columns have observation models."""
    derived: dict[str, Float[Array, "k t"]]


def noisy_starts(task: Task) -> np.ndarray:
    """The states that start at a first observation, and so carry its noise."""
    sources = task.layout.system.plan.from_data
    return np.flatnonzero([c is not None and not task.loss.likelihood.stepwise for c in sources])


def cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda a: jnp.asarray(a, dtype) if eqx.is_inexact_array(a) else a, tree)


def simulate(
    task: Task,
    batch: Batch,
    shared: Float[Array, " p"],
    local: Float[Array, "k own+n"],
    horizon: Any = 1.0,
    derived: bool = False,
) -> Paths:
    """Solves each piece as far as the share `horizon` of its observed rows.

    `local` holds each piece's own coordinates and then its node: the state that it starts from,
    or for a piece that opens a trajectory, a change to the initial values.
    """
    layout, solver, dtype = task.layout, task.solver, jnp.dtype(task.solver.precision)
    common = layout.arrays(shared, False, dtype)
    own = layout.arrays(local[:, : layout.per_trajectory], True, dtype)
    args, first, origin, signals, regressors = cast(
        (batch.args, batch.first, batch.origin, batch.signals, batch.regressors), dtype
    )

    def system(own: dict[int, Array]) -> Any:
        return cast(layout.fill(common | own), dtype)

    def clock(t: Array, origin: Array | None) -> Array:
        return t if origin is None else t + origin

    def bound(part: Callable[[System], Any]) -> Callable[..., Array]:
        def call(t: Array, y: Array, given: Any) -> Array:
            (own, args, origin), inputs = given if batch.inputs else (given, None)
            return part(system(own))(clock(t, origin), y, (args, inputs) if inputs else args)

        return call

    events = [
        dataclasses.replace(
            event,
            condition=bound(lambda system, k=k: system.events()[k].condition),
            reset=event.reset and bound(lambda system, k=k: system.events()[k].reset),
        )
        for k, event in enumerate(system(jax.tree.map(lambda a: a[0], own)).events())
    ]

    def at_rows(part: Callable[..., Any], ts: Array, ys: Array, *beside: Any) -> Any:
        def one(own: Any, args: Any, origin: Any, t: Array, y: Array, *beside: Any) -> Any:
            inputs, args = beside[0], with_regressors(args, beside[1])
            return part(system(own), clock(t, origin), y, (args, inputs) if inputs else args)

        rows = jax.vmap(jax.vmap(one, (None, None, None, 0, 0, 0, 0)))
        return rows(own, args, origin, ts.astype(dtype), ys, *beside)

    fresh = jax.vmap(lambda o, *rest: system(o).initial(*rest))(own, args, first, batch.trajectory)
    y0 = jnp.where(batch.opens[:, None], fresh, 0) + local[:, layout.per_trajectory :] * task.spread
    y0 = y0.astype(dtype)
    breaks = jax.vmap(lambda o, a, _: system(o).breaks(a))(own, args, first)
    if breaks is not None and origin is not None:
        breaks = breaks - origin[:, None]

    used = batch.seen.any(axis=-1)
    rank = jnp.cumsum(used, axis=1)
    used &= rank - 1 < horizon * rank[:, -1:]
    last = jnp.max(jnp.where(used, batch.ts, batch.t0[:, None]), axis=1)
    ts = jnp.minimum(batch.ts, jnp.where(batch.linked, jnp.inf, last)[:, None])

    rate, given = bound(lambda system: system.rate), (own, args, origin)
    options: dict[str, Any] = dict(
        breaks=breaks,
        events=events,
        mass=layout.system.plan.mass or None,
        max_events=solver.max_events,
        method=solver.method,
        rtol=solver.rtol,
        atol=solver.atol,
        dt=solver.dt,
        max_steps=solver.max_steps,
        engine=solver.engine,
    )

    def solve(y0: Array, t0: Array, ts: Array, inputs: dict[str, Input]) -> Solution:
        return solve_ensemble(
            rate, y0, ts, given, t0=t0, inputs=inputs or None, doses=batch.doses, **options
        )

    if (regimen := batch.regimen) is not None:
        doses = jax.vmap(lambda o, *rest: regimen.given(system(o).model, *rest))
        doses, starts = doses(own, args, jnp.arange(len(y0))), (y0, fresh.astype(dtype))
        solution = solve_regimen(
            regimen, doses, rate, *starts, ts, given, inputs=batch.inputs, **options
        )
        ts = regimen.table_times(ts)
    elif (each := batch.transitions) is None:
        solution = solve(y0, batch.t0, ts, batch.inputs)
    else:
        ends = jnp.where(used, batch.ts, each.t0)[..., None]
        rows = jax.vmap(solve, 1, 1)(each.y0.astype(dtype), each.t0, ends, each.inputs)
        solution = joined(rows, ends[..., 0], rows.ys[:, :, 0])
    # Rows that do not count are swapped for a harmless state, or their NaN would reach the sum.
    solved = used & jnp.isfinite(solution.ys).all(axis=-1)
    safe = jnp.where(solved[..., None], solution.ys, jnp.asarray(task.spread, dtype))
    rows = ts, safe, signals, regressors
    values = at_rows(System.observe, *rows)
    if totals := layout.system.plan.totals:
        states = jnp.where(jnp.isfinite(solution.ys), solution.ys, safe)
        ends = batch.t0, y0
        since = [
            jnp.concatenate([a[:, None], b], 1) for a, b in zip(ends, (ts, states), strict=True)
        ]
        padded = jax.tree.map(lambda a: jnp.concatenate([a[:, :1], a], 1), (signals, regressors))
        before = jnp.asarray(batch.before)[..., None]
        earlier = jnp.take_along_axis(at_rows(System.observe, *since, *padded), before, axis=1)
        values -= jnp.where(np.isin(np.arange(values.shape[-1]), totals), earlier, 0)
    noise = at_rows(System.noise, *rows) if task.loss.noise else None
    seen = batch.seen & used[..., None]
    ok = solution.ok & ~(seen & ~jnp.isfinite(values)).any(axis=(1, 2))
    if noise is not None and task.loss.exact:
        ok &= ~(seen & ~jnp.isfinite(noise).all(axis=-1)).any(axis=(1, 2))
    further = at_rows(System.derived, *rows) if derived else {}
    return Paths(values, solved, seen, ok, y0, solution, noise, further)


def _counted(paths: Paths) -> Bool[Array, "k t c"]:
    return paths.seen & paths.ok[:, None, None]


def _for_gaps(batch: Batch, paths: Paths, weight: Any) -> Any:
    if batch.transitions is None:
        return weight
    # The variance of a diffusion grows with the time that it has had.
    gaps = (batch.ts - batch.transitions.t0)[..., None]
    return weight / jnp.sqrt(jnp.where(_counted(paths), gaps, 1.0))


def residuals(task: Task, batch: Batch, paths: Paths, weight: Any) -> Float[Array, "k t c"]:
    """Zero where a cell is missing or its piece failed. The caller charges for the failures."""
    if task.loss.exact:
        return scoring(task, batch, paths, weight)[:, 0]
    counted = _counted(paths)
    if batch.sides is not None:
        counted &= batch.sides * (paths.columns - batch.ys) <= 0
    predicted = jnp.where(counted, paths.columns, batch.ys)
    weight = weight if batch.weights is None else weight * batch.weights
    r = task.loss.residuals(predicted, batch.ys, _for_gaps(batch, paths, weight))
    return jnp.where(counted, r, 0.0)


def _cells(task: Task, batch: Batch, paths: Paths, weight: Any) -> tuple[Cells, Array, Any]:
    """With harmless arguments where nothing counts. Then the observations, and their tempering."""
    counted, noise = _counted(paths), paths.noise
    parts = (
        (1 / _for_gaps(batch, paths, weight), 1.0) if noise is None else jnp.unstack(noise, axis=-1)
    )
    at = (jnp.where(counted, x, 2.0).astype(float) for x in (paths.columns, *parts))
    temper = weight if task.loss.noise or task.loss.is_tempered else 1.0
    return Cells(*at), jnp.where(counted, batch.ys, 1.0), temper


def costs(task: Task, batch: Batch, paths: Paths, weight: Any) -> Float[Array, "k t c"]:
    """Minus the log-likelihood of each cell. Under a named loss, `weight` gives the noise."""
    at, observed, temper = _cells(task, batch, paths, weight)
    return jnp.where(_counted(paths), temper**2 * task.loss.costs(at, observed, batch.sides), 0.0)


def scoring(task: Task, batch: Batch, paths: Paths, weight: Any) -> Float[Array, "k layers t c"]:
    """Residuals whose Gauss-Newton model has the gradient and Fisher information of `costs`."""
    at, observed, temper = _cells(task, batch, paths, weight)
    found = temper * task.loss.scoring(at, observed, batch.sides)
    return jnp.where(_counted(paths), found, 0.0).swapaxes(0, 1)


def split(task: Task, batch: Batch, z: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """The `shared` and `local` arguments of `simulate`. `z` may end with the pieces' nodes."""
    layout, n = task.layout, len(task.spread)
    own = z[layout.head : task.size].reshape(task.count, layout.per_trajectory)[batch.trajectory]
    nodes = z[task.size :].reshape(-1, n)
    nodes = nodes[batch.piece] if len(nodes) else xp.zeros((len(own), n))
    return z[: layout.shared], xp.concatenate([own, nodes], axis=1)
