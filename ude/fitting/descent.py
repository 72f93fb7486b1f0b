"""The loss as one differentiable number, a step on it, and many steps in one compiled call."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ude.fitting.losses import WORST, own_cost
from ude.fitting.penalty import Penalty, Setting
from ude.fitting.task import Task, residuals, simulate, split

_OUTLIER = 20.0
_BITS = 10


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
    total, lost, failed = Penalty(task, jnp).cost(z, setting), 0.0, 0
    points = sum(part.seen.sum() for part in task.batches)
    for index, part in enumerate(task.batches):
        size, share = len(part.piece), 1.0
        if batch is not None and key is not None and batch < task.count:
            drawn = -(-batch * size // task.count)
            part = part.take(jax.random.randint(jax.random.fold_in(key, index), (drawn,), 0, size))
            share = drawn / size
        paths = simulate(task, part, *split(task, part, z), setting.horizon)
        if task.loss.function is None:
            costs = 0.5 * jnp.sum(residuals(task, part, paths, setting.weight) ** 2, axis=(1, 2))
            total += jnp.sum(_tamed(costs, paths.seen) if share < 1 else costs) / share
        else:
            counted = paths.seen & paths.ok[:, None, None]
            total += own_cost(task.loss.function, paths.columns, part.ys, counted).sum() / share
        lost += jnp.sum(paths.seen & ~paths.ok[:, None, None]) / share
        failed += jnp.sum(~paths.ok)
    return Cost(total / points, jnp.asarray(failed), jnp.asarray(lost / points))


def _tamed(costs: Array, seen: Array) -> Array:
    """The same costs, with less gradient from a trajectory that is far worse than the usual one.

    One that passes near a separatrix would otherwise decide a whole minibatch's step.
    """
    each = costs / jnp.maximum(seen.sum(axis=(1, 2)), 1)
    limit = _OUTLIER * jnp.nanmedian(jnp.where(each > 0, each, jnp.nan))
    pull = jax.lax.stop_gradient(jnp.where(each > limit, limit / each, 1.0))
    return pull * costs + jax.lax.stop_gradient((1 - pull) * costs)


def value_and_grad(task: Task, z: Any, setting: Setting, *draw: Any) -> tuple[Cost, Array]:
    def both(z: Array) -> tuple[Array, Cost]:
        found = cost(task, z, setting, *draw)
        return found.value, found

    gradient, found = jax.grad(both, has_aux=True)(z)
    return found, gradient


def coarse(gradient: Array) -> Array:
    """Rounded to a few bits, of which an entry far below the largest keeps fewer.

    Adam magnifies a difference in the last bit until it ends somewhere else. With this, a change of
    units or of the number of devices gives it the very same numbers.
    """
    size = jnp.maximum(jnp.abs(gradient), 2.0**-6 * jnp.abs(gradient).max())
    unit = jnp.ldexp(jnp.ones_like(size), jnp.frexp(size)[1] - _BITS)
    return jnp.where(unit > 0, jnp.round(gradient / unit) * unit, gradient)


def step(
    task: Task,
    optimizer: optax.GradientTransformation,
    z: Array,
    state: optax.OptState,
    setting: Setting,
    bounds: tuple[Array, Array],
    *draw: Any,
    slope: tuple[Cost, Array] | None = None,
) -> tuple[Array, optax.OptState, Cost]:
    """One update within the bounds, and the cost before it, which may be given with its `slope`."""
    found, gradient = slope or value_and_grad(task, z, setting, *draw)
    updates, state = optax.with_extra_args_support(optimizer).update(
        gradient,
        state,
        z,
        value=found.charged,
        grad=gradient,
        value_fn=lambda z: cost(task, z, setting, *draw).charged,
    )
    return jnp.clip(z + jnp.asarray(updates), *bounds), state, found


class Walker(NamedTuple):
    """One start of a first-order stage."""

    z: Array
    state: optax.OptState
    safe: Array
    """The last point at which most trajectories were solved."""
    reach: Array
    """The share of the planned horizon that is tried. It shrinks after a failure."""
    loss: Array
    spoiled: Array
    """A point with a gradient that was not finite, or NaN."""


class Schedule(NamedTuple):
    """What happens at each step: arrays with one entry for each."""

    horizon: Any
    rate: Any
    seed: Any


@eqx.filter_jit
def walk(
    task: Task,
    optimizer: optax.GradientTransformation,
    walkers: Walker,
    settings: Setting,
    bounds: tuple[Any, Any],
    plan: Schedule,
    count: Any,
    batch: int | None,
) -> Walker:
    """Takes the first `count` steps of the plan, for every start at once."""

    def advance(i: Array, walker: Walker, setting: Setting) -> Walker:
        setting = setting._replace(horizon=plan.horizon[i] * walker.reach)
        draw = jax.random.fold_in(jax.random.key(plan.seed), i), batch
        found, gradient = value_and_grad(task, walker.z, setting, *draw)
        slope, smooth = (found, coarse(gradient)), jnp.isfinite(gradient).all()
        z, state, _ = step(
            task, optimizer, walker.z, walker.state, setting, bounds, *draw, slope=slope
        )
        good = smooth & (found.lost < 0.25)
        z = jnp.where(good, walker.z + plan.rate[i] * (z - walker.z), (walker.z + walker.safe) / 2)
        return Walker(
            z,
            jax.tree.map(lambda new, old: jnp.where(good, new, old), state, walker.state),
            jnp.where(good, walker.z, walker.safe),
            jnp.where(good, jnp.minimum(walker.reach * 1.01, 1.0), walker.reach * 0.8),
            found.charged,
            jnp.where(smooth, walker.spoiled, walker.z),
        )

    each = jax.vmap(advance, (None, 0, 0))
    return jax.lax.fori_loop(0, count, lambda i, walkers: each(i, walkers, settings), walkers)
