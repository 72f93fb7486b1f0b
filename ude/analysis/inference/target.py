"""What a sampler and a profile need of a fitted model, and a fit's own answer to that."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ude.core.compiled import compiled
from ude.core.errors import InputError
from ude.data.dataset import Dataset
from ude.fitting import budget
from ude.fitting.problem.density import Density, pairs_of
from ude.fitting.problem.inverse import Optimum
from ude.fitting.problem.objective import Objective, on_device
from ude.fitting.problem.regularisation import first_setting
from ude.fitting.results.predict import place, with_room
from ude.fitting.results.record import Fit
from ude.fitting.stages.population import curvature, draws_for, marginal_slope, scales
from ude.optim.levenberg_marquardt import LevenbergMarquardt, Quadratic
from ude.optim.monitor import Monitor
from ude.optim.multistart import race


class Target(NamedTuple):
    """A likelihood and its priors, in coordinates `x` that have no units."""

    start: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    quadratics: Callable[[Sequence[np.ndarray]], list[Quadratic]]
    """Of minus the log of the likelihood and the given priors. `width` points share a call."""
    width: Callable[[int], int]
    """Fixes that number, given how many are wanted."""
    cost: Callable[[Float[Array, " x"], Float[Array, " latent"]], Array]
    """Minus the log of the posterior's density."""
    values: Callable[[Float[Array, " x"], Float[Array, " latent"]], dict[str, Array]]
    """In their own units. An array that is not a number is not summarised."""
    profiled: dict[str, int]
    """The values that one coordinate sets."""
    latent: int = 0
    """How many further coordinates `cost` takes, which are roughly standard normal."""
    others: Sequence[np.ndarray] = ()
    """Further optima."""
    has_weights: bool = False


def polished(target: Target, x: np.ndarray, monitor: Monitor) -> Quadratic:
    """The local model at the optimum near `x`."""
    method = LevenbergMarquardt(target.lower, target.upper, iterations=60, atol=1e-4)
    search = method.search(method.init(x), None, lambda _: monitor.should_stop())
    (end,) = race([search], lambda asked: target.quadratics([s.trial for s, _ in asked]), 1)
    return end.point


def target_of(fit: Fit, data: Dataset) -> Target:
    """A weight has a normal prior. Any other unknown that was given none has a flat one."""
    if fit.loss == "custom":
        raise InputError("A loss of your own is no likelihood.\nFit again with a named loss.")
    problem, z, _ = place(fit, data, None)
    problem = with_room(problem, problem.run(z), *fit.chosen_solver) or problem
    problem = problem.exact() if fit.task.loss.noise else problem
    task, layout, loss = problem.task, problem.task.layout, problem.task.loss
    weight, precision = fit.weight, np.zeros(task.size)
    if not loss.is_tempered and loss.likelihood.noise != "column":
        weight = loss.first_weight / np.sqrt(np.mean((loss.first_weight / fit.weight) ** 2))
    elif loss.noise:
        # Only overdispersion lasts. The bias of an estimated sd is that of the curvature alone.
        weight = np.where(fit.overdispersed or False, weight, 1.0)
    for slot in (slot for slot in layout.slots if slot.role == "weight"):
        precision[slot.span] = 1 / max(np.mean(z[slot.span] ** 2), 1.0)
    setting = first_setting(task)._replace(weight=weight, pool=fit.pool, precision=precision)
    best = Optimum(problem, Objective(task, problem.monitor), z, setting)
    density, u = Density.around(best)
    free = np.flatnonzero(density.free)
    if len(free) > (most := 5 * budget.MOST_FOR_JACOBIAN):
        raise InputError(f"The fit has {len(free):,} unknowns, and the limit here is {most:,}.")
    shape = task.count, 1, density.sizes.sd
    alike = (x for x, other in zip(fit.optima, fit.optima_layouts, strict=True) if other is None)
    others = [np.r_[layout.from_values(values), u[task.size :]][free] for values in alike]

    def whole(x: Any) -> Array:
        return jnp.asarray(u).at[free].set(x)

    def cost(x: Array, latent: Array) -> Array:
        u = whole(x)
        found = density.costs(u, latent.reshape(shape)).sum() + density.penalty(u)
        return found - _log_priors(density, u)

    def values(x: Array, latent: Array) -> dict[str, Array]:
        return _values(fit, density, whole(x), latent.reshape(shape))

    models = (_Marginal if density.sizes.sd else _Fisher)(best, density, u, free)
    # A value is profiled along the one coordinate that it depends on.
    slopes = jax.jit(jax.jacfwd(values))(u[free], np.zeros(np.prod(shape)))
    profiled = {
        name: int(np.flatnonzero(slope)[0])
        for name, slope in slopes.items()
        if slope.ndim == 1 and np.count_nonzero(slope) == 1
    }
    bounds = (bound[free] for bound in density.bounds)
    rest = profiled, int(np.prod(shape)), others, layout.shared > layout.physical
    return Target(u[free], *bounds, models, models.widen, cost, values, *rest)  # pyright: ignore[reportCallIssue]


def _log_priors(density: Density, u: Array) -> Array:
    """What turns the penalties, which are on values or on their logs, into a density of `u`.

    A noise level is flat in its log, a population's sd in itself, and its correlations are flat
    over all correlation matrices (Lewandowski, Kurowicka and Joe, 2009).
    """
    layout, count, parts = density.task.layout, density.task.count, density.parts(u)

    def each(field: Any) -> np.ndarray:
        return layout.expand(layout.each(field), count).astype(bool)

    moving = density.free[: len(parts.z)] & ~each(lambda slot: slot.role == "weight")
    logs = each(lambda slot: slot.role == "noise" or (slot.prior or ("",))[0] == "lognormal")
    sizes = jnp.abs(jnp.sinh(parts.z[moving & logs]))
    found = jnp.log(layout.slopes(parts.z, jnp)[moving]).sum() - jnp.log(sizes).sum()
    rows, columns = pairs_of(layout)
    squares = jnp.ones(len(parts.sd)).at[rows].add(parts.pairs**2)
    return found - (len({*rows, *columns}) + 1) / 2 * jnp.log(squares).sum()


def _values(fit: Fit, density: Density, u: Array, draws: Array) -> dict[str, Array]:
    layout, parts, found = density.task.layout, density.parts(u), {}
    own = density.own(u, draws)[0][:, 0]
    head = layout.arrays(u[: layout.shared], False, float)
    head |= layout.arrays(u[layout.shared : layout.head], True, float)
    each, pooled = layout.arrays(own, True, float), []
    for name, slot, index in fit.named():
        name += "(0)" * (slot.role == "initial")
        for place_in_slot, k in np.ndenumerate(index):
            label = name + "".join(f"[{i}]" for i in place_in_slot)
            if slot.pool or not slot.per_trajectory:
                found[label] = head[slot.leaf].ravel()[k - slot.start]
            if slot.per_trajectory:
                values = each[slot.leaf].reshape(len(own), -1)[:, k - slot.start]
                named = {f"{label}[{id}]": x for id, x in zip(fit.ids[:24], values, strict=False)}
                found |= {f"{label}.own": values} if slot.pool or len(own) > 24 else named
            if slot.pool:
                pooled.append((k, label, 1.0 if slot.signed else layout.slopes(fit.z)[k]))
    pooled = sorted(pooled)
    found |= {f"{name}.sd": sd * unit for (_, name, unit), sd in zip(pooled, parts.sd, strict=True)}
    rows = density.factor(u) / parts.sd[:, None]
    for i, j in zip(*pairs_of(layout), strict=True):
        found[f"correlation({pooled[j][1]}, {pooled[i][1]})"] = rows[i] @ rows[j]
    for slot in (slot for slot in layout.slots if slot.role == "noise"):
        spread = density.task.loss.families[fit.columns.index(slot.name)].spread
        found[f"{slot.name}.{spread}"] = head[slot.leaf]
    if density.sizes.noise:
        levels = zip(
            fit.columns[: max(density.sizes.noise, 1)], 1 / density.weight(u), strict=False
        )
        found |= {f"{name}.sd": level for name, level in levels}
    for k, state in enumerate(density.measured if len(own) == 1 else ()):
        first = density.task.batches[0].first[0, layout.system.plan.from_data[state]]
        found[f"{fit.states[state]}(0)"] = first + parts.starts[k] * density.task.spread[state]
    found |= {"weights": u[layout.weights]} if layout.shared > layout.physical else {}
    return collections.OrderedDict(found)  # JAX would sort a plain dict.


@compiled
def _fisher(density: Density, u: Any, free: Any, xs: Any) -> Any:
    def one(x: Array) -> Any:
        def both(x: Array) -> Any:
            r, cost = density.scoring(u.at[free].set(x))
            return r, (r, cost)

        def penalty(x: Array) -> Array:
            return density.penalty(u.at[free].set(x))

        slopes, (r, cost) = jax.jacfwd(both, has_aux=True)(x)
        # Each prior acts on one coordinate.
        pull, bend = jax.jvp(jax.grad(penalty), (x,), (jnp.ones_like(x),))
        return cost + penalty(x), r @ slopes + pull, slopes.T @ slopes + jnp.diag(bend.clip(0))

    return jax.vmap(one)(xs)


@dataclasses.dataclass
class _Fisher:
    """Local models whose curvature is Fisher's information."""

    best: Optimum
    density: Density
    u: np.ndarray
    free: np.ndarray
    width: int = 1

    def widen(self, wanted: int) -> int:
        entries = self.best.objective.points * len(self.free)
        self.width = int(np.clip(10_000_000 // entries, 1, wanted))
        return self.width

    def __call__(self, points: Sequence[np.ndarray]) -> list[Quadratic]:
        padded = np.array([*points, *[points[0]] * (self.width - len(points))])
        return _sound(points, *jax.device_get(_fisher(self.density, self.u, self.free, padded)))


class _Marginal(_Fisher):
    """Of a population's marginal likelihood. All have the curvature that the estimate has."""

    def widen(self, wanted: int) -> int:
        return 1  # Its draws are a large batch already.

    def _slope(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        u = self.u.copy()
        u[self.free] = x
        (cost, _), gradient = jax.device_get(marginal_slope(self._on_device, u, self._draws))
        return cost, gradient[self.free]

    @functools.cached_property
    def _on_device(self) -> Density:
        return on_device(self.density)

    @functools.cached_property
    def _draws(self) -> Any:
        return draws_for(self.best)

    @functools.cached_property
    def _curvature(self) -> np.ndarray:
        scale = scales(self.best, self.density, self.u, self.best.objective.free)[self.free]
        scale, upper = np.where(scale > 0, scale, 0.05), self.density.bounds[1][self.free]
        matrix = curvature(lambda x: self._slope(x)[1], self.u[self.free], scale, upper)
        sizes, axes = np.linalg.eigh(matrix)
        return (axes * np.abs(sizes)) @ axes.T / np.outer(scale, scale)

    def __call__(self, points: Sequence[np.ndarray]) -> list[Quadratic]:
        costs, gradients = zip(*map(self._slope, points), strict=True)
        return _sound(points, costs, gradients, [self._curvature] * len(points))


def _sound(points: Sequence[np.ndarray], *parts: Any) -> list[Quadratic]:
    found = [Quadratic(x, float(c), g, h) for x, c, g, h in zip(points, *parts, strict=False)]
    usable = (each.is_smooth and np.isfinite(each.cost) for each in found)
    return [
        q if ok else dataclasses.replace(q, cost=np.inf)
        for q, ok in zip(found, usable, strict=True)
    ]
