"""ude, and the baseline: `jit(vmap(diffrax))` in each of its likely settings."""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import ude

from .cases import Case
from .measure import Route, gradients_of, sample

Solver = Callable[[Any, Any, Any, np.ndarray, Any], Any]
"""`(model, y0s, ps, ts, factor on the tolerances) -> ys`."""


def compiled_task(case: Case, solver: Solver, factor: float) -> Callable[[], Any]:
    weights, rest = eqx.partition(case.weights(), eqx.is_array)
    optimiser = optax.adam(1e-3)

    def solve(weights: Any, y0s: Any, ps: Any) -> Any:
        return solver(eqx.combine(weights, rest), y0s, ps, case.ts, factor)

    def gradient(weights: Any, *data: Any) -> Any:
        return jax.value_and_grad(lambda w: jnp.mean((solve(w, *data) - 1) ** 2))(weights)

    def step(weights: Any, y0s: Any, ps: Any, state: Any) -> Any:
        loss, slopes = gradient(weights, y0s, ps)
        updates, state = optimiser.update(slopes, state)
        return loss, optax.apply_updates(weights, updates), state

    def steps(weights: Any, y0s: Any, ps: Any, state: Any) -> Any:
        def one(carry: tuple, _: None) -> tuple:
            loss, *carry = step(carry[0], y0s, ps, carry[1])
            return tuple(carry), loss

        return jax.lax.scan(one, (weights, state), length=case.steps)

    operands = (weights, *case.data(), *([optimiser.init(weights)] if case.task == "step" else []))
    leaves, tree = jax.tree.flatten(operands)
    task = {"solve": solve, "gradient": gradient, "step": steps}[case.task]
    flat = jax.jit(lambda *leaves: jax.tree.leaves(task(*tree.unflatten(leaves))))
    # A GPU would otherwise give the baseline's network TensorFloat-32 noise.
    with jax.default_matmul_precision("highest"):
        return functools.partial(flat.lower(*leaves).compile(), *leaves)


def jax_route(name: str, case: Case, solver: Solver) -> Route:
    y0s, ps, ts = sample(case)
    solve = jax.jit(lambda factor: solver(case.weights(), y0s, ps, ts, factor))

    def states(factor: float) -> np.ndarray:
        with jax.default_matmul_precision("highest"):
            return np.asarray(solve(np.asarray(factor, case.dtype)))

    @jax.jit
    def slopes(factor: Any) -> Any:
        return gradients_of(case.weights(), lambda *given: solver(*given, ts, factor), y0s, ps)

    def gradients(factor: float) -> np.ndarray:
        with jax.default_matmul_precision("highest"):
            return np.asarray(slopes(np.asarray(factor, case.dtype)))

    task = functools.partial(compiled_task, case, solver)
    return Route(name, task, states, repeats=True, gradients=gradients)


def ude_solution(
    case: Case, model: Any, y0s: Any, ps: Any, ts: Any, factor: Any, **options: Any
) -> Any:
    tolerances = {"rtol": case.rtol * factor, "atol": case.atol * factor}
    return ude.solve_ensemble(model, y0s, ts, ps, t0=0, **tolerances, **options)


def ude_route(case: Case, name: str = "ude", **options: Any) -> Route:
    options = {"engine": "fused", "method": "rodas5p" if case.stiff else "tsit5", **options}
    return jax_route(name, case, lambda *given: ude_solution(case, *given, **options).ys)


def without_a_solve(case: Case) -> Route:
    """One evaluation of the model in the solve's place. No solver can be faster than this."""

    def evaluate(model: Any, y0s: Any, ps: Any, ts: Any, factor: Any) -> Any:
        return jax.vmap(model, (None, 0, 0))(0.0, y0s, ps)[:, None] * ts[:, None]

    return jax_route("no solve: dispatch and the optimiser alone", case, evaluate)


def _diffrax(
    case: Case,
    solver: Any,
    gains: dict,
    model: Any,
    y0s: Any,
    ps: Any,
    ts: Any,
    factor: Any,
    **options: Any,
) -> Any:
    controller = diffrax.PIDController(case.rtol * factor, case.atol * factor, **gains)
    if case.stiff:  # an implicit method's interpolant is far less accurate than its steps
        controller = diffrax.ClipStepSizeController(controller, step_ts=jnp.asarray(ts))
    saveat = (
        diffrax.SaveAt(ts=jnp.asarray(ts, y0s.dtype)) if len(ts) > 1 else diffrax.SaveAt(t1=True)
    )

    def one(y0: Any, p: Any) -> Any:
        start, end = jnp.zeros((), y0.dtype), jnp.asarray(ts[-1], y0.dtype)
        problem = (diffrax.ODETerm(model), solver, start, end, None, y0, p)
        return diffrax.diffeqsolve(
            *problem, saveat=saveat, stepsize_controller=controller, throw=False, **options
        )

    return jax.vmap(one)(y0s, ps)


def diffrax_routes(case: Case, every_setting: bool) -> list[Route]:
    """The first is the setting that is usually fastest."""
    if case.stiff:
        gains = {"pcoeff": 0.3, "icoeff": 0.4}
        methods = {
            "Kvaerno5": (diffrax.Kvaerno5(), {}),
            "Kvaerno5, PI": (diffrax.Kvaerno5(), gains),
            "Kvaerno3, PI": (diffrax.Kvaerno3(), gains),
        }
    else:
        methods = {
            "Tsit5": (diffrax.Tsit5(), {}),
            "Tsit5, stages by scan": (diffrax.Tsit5(scan_kind="bounded"), {}),
        }
    routes = []
    for i, (name, (solver, gains)) in enumerate(methods.items()):
        run = functools.partial(_diffrax, case, solver, gains)
        settings = {"": {"max_steps": 10**5}}
        if case.task != "solve":
            # Storing every step saves all recomputation, and a tight limit keeps the store small.
            count = eqx.filter_jit(
                lambda *x, run=run: run(*x, case.ts, 1.0).stats["num_steps"].max()
            )
            most = int(1.2 * int(count(case.weights(), *case.data()))) + 2
            adjoint = diffrax.RecursiveCheckpointAdjoint(most)
            settings = {", every step kept": {"adjoint": adjoint, "max_steps": most}}
            if i == 0 and every_setting:
                settings[", default checkpoints"] = {"max_steps": most}
        for suffix, options in settings.items():
            solve = functools.partial(run, **options)
            routes.append(
                jax_route(f"diffrax ({name}{suffix})", case, lambda *x, f=solve: f(*x).ys)
            )
        if not every_setting:
            break
    return routes
