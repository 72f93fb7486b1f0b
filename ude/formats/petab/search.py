"""The fit of a PEtab problem: multistart, a local search from each start, and the best refined."""

import dataclasses
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from ude.core.errors import UdeError
from ude.fitting.likelihoods import Normal
from ude.fitting.results.covariance import Z95
from ude.fitting.stages.optima import PLAUSIBLE
from ude.formats.petab.posterior import Posterior
from ude.formats.petab.simulator import SolverOptions
from ude.models.source import listing
from ude.optim.gradient_methods import Slope, lbfgs, projected_step
from ude.optim.levenberg_marquardt import Damping, LevenbergMarquardt, Quadratic, State
from ude.optim.monitor import Monitor, finite
from ude.optim.multistart import WIDTH, LocalMinimum, Multistart, race

_ITERATIONS = 500
_SLOW = 0.5  # A gain in log-likelihood, below which residuals that stay large hold a search back.


Ends = list[LocalMinimum]


class Descent:
    def __init__(self, posterior: Posterior, options: SolverOptions, monitor: Monitor) -> None:
        self.posterior, self.space, self.monitor = posterior, posterior.space, monitor
        self.options, self.best = options, np.inf
        self.bounds = self.space.lower, self.space.upper
        self._quadratic = jax.jit(jax.vmap(self._model, (0, None)))
        self._slope = jax.jit(jax.value_and_grad(self._cost))
        self.width: int | None = None

    def _cost(self, z: Array) -> Array:
        return self.posterior.terms(self.space.vector(z), self.options).objective

    def _model(self, z: Array, looseness: Array) -> tuple[Array, Array, Array]:
        """The cost, its gradient, and a curvature that is Fisher's information at an optimum."""
        posterior, table = self.posterior, self.posterior.table
        tolerances = {key: getattr(self.options, key) * looseness for key in ("rtol", "atol")}

        def parts(z: Array) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
            terms = posterior.terms(self.space.vector(z), self.options._replace(**tolerances))
            found = (terms.objective, terms.residuals)
            return (*found, jnp.log(terms.run.sigma)), found

        (gradient, slopes, spreads), (cost, residuals) = jax.jacfwd(parts, has_aux=True)(z)
        curvature = (slopes.T * posterior.noise.weights(residuals)) @ slopes + spreads.T @ spreads
        if table.priors:  # each acts on one coordinate
            pull = jax.grad(lambda z: table.penalty(self.space.vector(z)))
            curvature += jnp.diag(jnp.maximum(jax.jvp(pull, (z,), (jnp.ones_like(z),))[1], 0))
        return cost, gradient, curvature

    def quadratics(self, points: list[np.ndarray], looseness: float) -> list[Quadratic]:
        """The cost is infinite where there is no gradient."""
        self.width = self.width or min(len(points), WIDTH)
        padded = np.array([*points, *[points[0]] * (self.width - len(points))])
        with self.monitor.running("curvature"):
            costs, gradients, curvatures = jax.device_get(self._quadratic(padded, looseness))
        for z, cost in zip(points, costs, strict=False):
            self._met(z, cost)
        sound = np.isfinite(np.c_[costs, gradients, curvatures.sum(axis=1)]).all(axis=1)
        costs = np.where(sound, costs, np.inf).tolist()
        return list(map(Quadratic, points, costs, gradients, curvatures))

    def _met(self, z: np.ndarray, cost: float) -> None:
        if np.isfinite(cost):
            self.monitor.met("objective", float(cost), z.copy())

    def _report(self, stage: str, step: int, total: int | None, cost: float, z: np.ndarray) -> None:
        if cost <= self.best:
            self.best = cost
            self.monitor.reached(z)
        self.monitor.report(stage, step, total, self.best)

    def _once(self, name: str, start: np.ndarray, work: Callable[[], Ends]) -> Ends:
        ends, self.best = self.monitor.once(name, start, lambda: (work(), self.best))
        return list(map(LocalMinimum._make, ends))

    def marquardt(
        self, starts: np.ndarray, *, rough: bool, enough: Callable[[Ends], bool] = lambda _: False
    ) -> Ends:
        """Several starts share each compiled call. A rough search has looser tolerances."""
        self.width = self.width or min(len(starts), WIDTH)
        return self._once("starts", starts, lambda: self._marquardt(starts, rough, enough))

    def _marquardt(self, starts: np.ndarray, rough: bool, enough: Callable[[Ends], bool]) -> Ends:
        monitor, alone = self.monitor, len(starts) == 1
        looseness = max(1e-6 / self.options.rtol, 1.0) if rough and self.options.rtol else 1.0
        method = LevenbergMarquardt(
            *self.bounds,
            iterations=_ITERATIONS,
            atol=1e-4 if rough else 1e-8,
            patience=5,
            rejections=12,
            damping=Damping(first=1.0, share=0.0),
            secant_below=_SLOW,
        )
        ends, kept, self.best = monitor.kept() or ([], [], self.best)
        ends = list(map(LocalMinimum._make, ends))
        lanes = [(State(z, at and Quadratic(*at), *rest), k) for (z, at, *rest), k in kept]
        lanes += [(method.init(starts[k]), k) for k in range(len(ends) + len(kept), len(starts))]

        def evaluate(requests: list[tuple[State[Any], int]]) -> list[Quadratic]:
            kept = [
                (s._replace(point=s.point and dataclasses.astuple(s.point)), k) for s, k in requests
            ]
            monitor.keep((ends, kept, self.best))
            found = self.quadratics([state.trial for state, _ in requests], looseness)
            monitor.should_stop()
            return found

        def watch(state: State[Any]) -> bool:
            if alone:
                point = state.point
                self._report("Levenberg-Marquardt", state.iterations + 1, None, point.cost, point.z)
            return monitor.stopped

        def search(state: State[Any], number: int) -> Generator[Any, Quadratic, None]:
            ends.append(LocalMinimum.of((yield from method.search(state, number, watch)), number))
            if not alone:
                self._report("starts", len(ends), len(starts), ends[-1].cost, ends[-1].z)

        searches = [search(*lane) for lane in lanes]
        race(searches, evaluate, self.width or 1, lambda: monitor.stopped or enough(ends))
        return ends

    def slope(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        """Infinite where there is no gradient."""
        with self.monitor.running("gradient"):
            cost, gradient = jax.device_get(self._slope(z))
        self._met(z, cost)
        sound = np.isfinite(cost) and np.isfinite(gradient).all()
        return (float(cost), gradient) if sound else (np.inf, np.zeros(len(z)))

    def lbfgs(self, z: np.ndarray) -> LocalMinimum:
        def slope(z: np.ndarray) -> Slope:
            cost, gradient = self.slope(z)
            return (0, cost), gradient

        def report(step: int, best: LocalMinimum) -> None:
            self._report("L-BFGS", step, None, best.cost, best.z)

        def work() -> Ends:
            limits = self.bounds, 4 * _ITERATIONS
            return [lbfgs(slope, z, *limits, self.monitor, report, unitless=True)]

        return self._once("L-BFGS", z, work)[0]

    def first_order(self, z: np.ndarray, optimizer: Any, steps: int) -> LocalMinimum:
        return self._once("steps", z, lambda: [self._first_order(z, optimizer, steps)])[0]

    def _first_order(self, z: np.ndarray, optimizer: Any, steps: int) -> LocalMinimum:
        advance = jax.jit(lambda *at: projected_step(optimizer, *at, self._cost, self.bounds))  # pyright: ignore[reportCallIssue]
        leaves, structure = jax.tree.flatten(optimizer.init(jnp.asarray(z)))
        kept: Any = self.monitor.kept() or (0, z, (np.inf, z), leaves)
        done, z, (least, best), leaves = kept
        state = structure.unflatten(leaves)
        for step in range(done, steps + 1):
            self.monitor.keep((step, z, (least, best), jax.tree.leaves(state)))
            cost, gradient = self.slope(z)
            least, best = (cost, z) if cost < least else (least, best)
            if step % 10 == 0:
                self._report("first-order steps", step, steps, least, best)
            if least == np.inf or self.monitor.should_stop():
                break
            if cost == np.inf:
                z = (z + best) / 2
            else:
                z, state = advance(z, state, cost, gradient)
                z = np.asarray(z)
        return LocalMinimum((0, least), best, True)


_MOST_FOR_MARQUARDT = 300
_FEWEST_STARTS, _MOST_STARTS = 64, 256
_AGREEMENT = 0.01


@dataclass(frozen=True)
class SearchOptions:
    """The keys of a config's `fit` section that apply."""

    seed: int = 0
    starts: int | None = None
    nominal: bool = True
    optimizer: Any = None
    steps: int | None = None
    finish: Any = "auto"


class Estimate(NamedTuple):
    vector: np.ndarray
    starts: list[dict[str, Any]]
    intervals: dict[str, list[float | None]]
    notes: list[str]


def search(posterior: Posterior, plan: SearchOptions, monitor: Monitor) -> Estimate:
    space = posterior.space
    if not len(posterior.table.free):
        return Estimate(posterior.table.nominal, [], {}, ["The problem estimates nothing."])
    from_nominal = plan.nominal and not np.isnan(space.nominal).all()
    count = plan.starts or (1 if space.is_weight.any() else _MOST_STARTS)
    points = space.draw(np.random.default_rng(plan.seed), count, nominal=plan.nominal)
    if from_nominal:
        points[0] = np.where(np.isnan(space.nominal), points[0], space.nominal)
    with monitor.running("simulation"):
        options = patient(posterior, posterior.typical)
    descent, finish = Descent(posterior, options, monitor), plan.finish
    if finish == "auto":
        finish = "lm" if len(space.lower) <= _MOST_FOR_MARQUARDT else "lbfgs"

    ends = _explore(descent, points, plan, finish)
    best = min(ends, key=lambda end: end.cost)
    if best.cost == np.inf and not monitor.stopped:
        cause = posterior.failure(posterior.evaluate(space.vector(points[0], np)))
        raise UdeError(
            f"None of the {len(ends)} starts has a likelihood and a gradient. {cause}\n"
            "Narrow the bounds, give other nominal values, or raise fit.starts."
        )
    starts = [
        {"objective": finite(end.cost), "nominal": bool(from_nominal and end.start == 0)}
        for end in sorted(ends, key=lambda end: end.cost)
    ]
    notes, intervals = [], {}
    if len(ends) > 1:
        more = " More starts (fit.starts) may find a better one." * (_agreeing(ends) < 3)
        notes.append(f"{_agreeing(ends)} of {len(ends)} starts reached the best objective.{more}")
    if finish == "lm" and not monitor.stopped:
        if len(points) > 1:
            descent.best = np.inf
            (refined,) = descent.marquardt(best.z[None], rough=False)
            best = refined if refined.cost < np.inf else best
        intervals, differing = _spanning(descent, best, ends)
        if differing:
            notes.append(
                f"Another optimum fits about as well, and differs in {listing(differing)}. The "
                "intervals span both."
            )
    if not best.converged and not monitor.stopped:
        notes.append("The search was still improving when it reached its limit of iterations.")
    return Estimate(space.vector(best.z, np), starts, intervals, notes)


def patient(posterior: Posterior, vector: np.ndarray) -> SolverOptions:
    """A wild point is not worth many more steps than the sensible one `vector` takes."""
    steps = posterior.evaluate(vector).run.solution.steps.max()
    limit = 2 ** int(np.ceil(np.log2(max(20 * steps, 8000))))
    return posterior.options._replace(max_steps=posterior.options.max_steps or limit)


def _agreeing(ends: Ends) -> int:
    return len(Multistart(0.0, _AGREEMENT, ends).agreeing)


def _explore(descent: Descent, points: np.ndarray, plan: SearchOptions, finish: Any) -> Ends:
    """Unless their number is given, the starts end once most of them agree."""
    wide = finish == "lbfgs" and plan.finish == "auto" and descent.space.is_weight.any()
    first = plan.optimizer is not None or plan.steps is not None or wide
    steps = 1000 if plan.steps is None else plan.steps

    def alone(z: np.ndarray) -> LocalMinimum:
        end = LocalMinimum(
            (0, descent.monitor.once("start", z, lambda: descent.slope(z)[0])), z, True
        )
        if first:
            end = descent.first_order(z, plan.optimizer or optax.adam(1e-2), steps)
        if finish == "none" or descent.monitor.stopped:
            return end
        if finish == "lm":
            return descent.marquardt(end.z[None], rough=len(points) > 1)[0]
        return (
            descent.lbfgs(end.z) if finish == "lbfgs" else descent.first_order(end.z, finish, steps)
        )

    def enough(ends: Ends) -> bool:
        agreed = len(ends) >= _FEWEST_STARTS and 2 * _agreeing(ends) > len(ends)
        # The nominal start may be slow, and still the best.
        return agreed and plan.starts is None and any(end.start == 0 for end in ends)

    if finish == "lm" and not first:
        return descent.marquardt(points, rough=len(points) > 1, enough=enough)
    ends: Ends = []
    for start, z in enumerate(points):
        ends.append(alone(z)._replace(start=start))
        if descent.monitor.stopped or enough(ends):
            break
    return ends


def _spanning(
    descent: Descent, best: LocalMinimum, ends: Ends
) -> tuple[dict[str, list[float | None]], list[str]]:
    """The intervals of all plausible optima, joined; and the parameters that this has widened."""
    found, differing, scalars = _intervals(descent, best.z), {}, descent.posterior.table.scalars
    for end in sorted(ends, key=lambda end: end.cost):
        if not found or not end.cost < best.cost + PLAUSIBLE:
            break
        values = dict(zip(scalars, descent.space.vector(end.z, np), strict=False))
        outside = [
            name
            for name, (low, high) in found.items()
            if (low is not None and values[name] < low)
            or (high is not None and values[name] > high)
        ]
        if outside and end.converged:
            own, differing = _intervals(descent, end.z), differing | dict.fromkeys(outside)
            for name in outside:
                sides = zip((min, max), found[name], own.get(name, (None, None)), strict=True)
                found[name] = [None if a is None or b is None else f(a, b) for f, a, b in sides]
    return found, list(differing)


def _intervals(descent: Descent, z: np.ndarray) -> dict[str, list[float | None]]:
    """From the curvature, on the scale of the search. An end beyond a bound is None."""
    space, table = descent.space, descent.posterior.table
    is_normal = all(isinstance(each, Normal) for each in descent.posterior.noise.rows)
    if space.is_weight.any() or not is_normal:
        return {}
    curvature = descent.quadratics([z], 1.0)[0].curvature
    if not np.isfinite(curvature).all():
        return {}
    sizes, axes = np.linalg.eigh(curvature)
    reach = Z95 * np.sqrt(axes**2 @ (1 / np.maximum(sizes, 1e-14 * max(sizes.max(), 1))))
    ends = []
    for point in (z - reach, z + reach):
        known = (point >= space.lower) & (point <= space.upper) & (reach < 100)
        values = space.vector(np.where(known, point, z), np)[table.free]
        ends.append([float(value) if ok else None for value, ok in zip(values, known, strict=True)])
    return {table.scalars[i]: list(pair) for i, *pair in zip(table.free, *ends, strict=True)}
