"""`solve` and `solve_ensemble`."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree, Real

from ude.core.errors import InputError
from ude.core.forcing import Doses, Input
from ude.core.problem import STIFF, Plan, Problem, Trail
from ude.core.solution import Solution, Status
from ude.solving import options, schedule
from ude.solving.choice import make_plan, method_name
from ude.solving.primitives import solve_one
from ude.solving.state import StateLayout, as_array, is_traced
from ude.solving.times import read_timeline
from ude.solving.tolerances import default_atol
from ude.solving.trace import Model, trace_model

if TYPE_CHECKING:
    from diffrax import AbstractSolver

Engine = Literal["auto", "fused", "diffrax"]


def solve(
    model: Model,
    y0: PyTree[ArrayLike],
    ts: Real[ArrayLike, " t"],
    args: PyTree = None,
    *,
    t0: Real[ArrayLike, ""] | None = None,
    inputs: PyTree[Input] | None = None,
    doses: Doses | None = None,
    breaks: Real[ArrayLike, " b"] | None = None,
    method: "str | AbstractSolver | None" = None,
    rtol: Real[ArrayLike, ""] | None = None,
    atol: PyTree[ArrayLike] | None = None,
    dt: Real[ArrayLike, ""] | None = None,
    max_steps: int | None = None,
    engine: Engine = "auto",
) -> Solution:
    """Solve `dy/dt = model(t, y, args)` from `y0`, and save the state at the times `ts`.

    It composes with `jit`, `vmap`, `grad` and `jvp`, and computes in `y0`'s float type.

    Args:
        ts: Times that only rise or only fall. They may repeat.
        t0: The time of `y0`. By default `ts[0]`.
        inputs: An `Input` or a pytree of them. The model's third argument is then
            `(args, the inputs at t)`.
        doses: Amounts to add to the state along the way.
        breaks: Times at which the right-hand side jumps. Steps land on them.
        method: "tsit5", "dopri8", "rodas5p", "kvaerno5" or a diffrax solver. By default "tsit5",
            and a stiff method for a trajectory that turns out to be stiff.
        rtol: By default 1e-6 in float64 and 1e-4 in float32.
        atol: A number, or one for each state. By default 1e-8 in float64 and 1e-6 in float32,
            and less for a state that starts below 1.
        dt: A fixed step size, in place of error control.
        max_steps: The limit on attempted steps. By default a million.
        engine: "fused" raises an error where "auto" would turn to the diffrax engine.
    """
    return _solve(
        model, y0, ts, args, t0, inputs, doses, breaks, method, rtol, atol, dt, max_steps, engine
    )


def solve_ensemble(
    model: Model,
    y0s: PyTree[Real[ArrayLike, "n ..."]],
    ts: Real[ArrayLike, "*#n t"],
    args: PyTree = None,
    *,
    t0: Real[ArrayLike, "*#n"] | None = None,
    inputs: PyTree[Input] | None = None,
    doses: Doses | None = None,
    breaks: Real[ArrayLike, "*#n b"] | None = None,
    method: "str | AbstractSolver | None" = None,
    rtol: Real[ArrayLike, ""] | None = None,
    atol: PyTree[ArrayLike] | None = None,
    dt: Real[ArrayLike, ""] | None = None,
    max_steps: int | None = None,
    engine: Engine = "auto",
) -> Solution:
    """Solve N trajectories of one model, each with its own steps and status.

    Every leaf of `y0s` and of `args` has a leading axis N; what the trajectories share belongs in
    the model. `ts`, `t0`, `breaks`, inputs and doses may have that axis too. Pad a ragged row of
    `ts` with its last time. The options are those of `solve`.
    """
    given = (t0, inputs, doses, breaks, method, rtol, atol, dt, max_steps, engine)
    return _solve(model, y0s, ts, args, *given, ensemble=True)


def _solve(
    model: Model,
    y0: PyTree,
    ts: Any,
    args: PyTree,
    t0: Any,
    inputs: PyTree,
    doses: Doses | None,
    breaks: Any,
    method: Any,
    rtol: Any,
    atol: Any,
    dt: Any,
    max_steps: int | None,
    engine: str,
    ensemble: bool = False,
) -> Solution:
    y0 = jax.tree.map(lambda leaf: as_array(leaf, "y0"), y0)
    layout = StateLayout.of(y0, batch_axes=int(ensemble))
    n = _ensemble_size(y0, args) if ensemble else None
    signals, signal_tree = jax.tree.flatten(inputs, is_leaf=lambda x: isinstance(x, Input))
    line = read_timeline(ts, t0, signals, doses, breaks, layout, n)
    control, atol = options.read_control(rtol, dt, layout.dtype), options.read_atol(atol, layout)
    kinds = tuple(signal.kind for signal in signals)
    field, params, param_axes = trace_model(
        model, layout, args, line.t0, signal_tree.unflatten(kinds), bool(line.breaks), ensemble
    )
    plan, reason = make_plan(
        field, engine, method, dt is not None, options.read_max_steps(max_steps), y0
    )
    operands = (jax.tree.leaves(y0), line, control, atol, params)
    run = functools.partial(
        _run,
        *operands,
        layout=layout,
        kinds=kinds,
        param_axes=tuple(param_axes) if ensemble else None,
        unchecked=is_traced(line),
    )
    if plan.engine == "diffrax" and len(plan.methods) == 2 and not is_traced(operands):
        # An implicit solver is slow to compile, so first see whether it is needed.
        ys, trail = run(plan=dataclasses.replace(plan, methods=(plan.methods[0], None)))
        if is_traced(trail) or np.any(np.asarray(trail.status) == STIFF):
            ys, trail = run(plan=plan)
    else:
        ys, trail = run(plan=plan)
    return Solution(
        as_array(ts, "ts"),
        ys,
        trail.steps,
        trail.stiff,
        trail.status,
        plan.engine,
        reason,
        tuple(map(method_name, plan.methods)),
    )


def _ensemble_size(y0s: PyTree, args: PyTree) -> int:
    numbers = [("y0s", path, x) for path, x in jax.tree.leaves_with_path(y0s)]
    numbers += [("args", p, x) for p, x in jax.tree.leaves_with_path(args) if eqx.is_array_like(x)]
    size = np.shape(numbers[0][2])[:1]
    for name, path, leaf in numbers:
        if not size or np.shape(leaf)[:1] != size:
            length = f" of length {size[0]}" if size else ""
            raise InputError(
                f"{name}{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}, but each leaf of "
                f"y0s and args needs a leading axis{length}, with one entry per trajectory. "
                "Put values that all trajectories share in the model."
            )
    return size[0]


@functools.partial(jax.jit, static_argnames=("plan", "layout", "kinds", "param_axes", "unchecked"))
def _run(
    y0: list[Array],
    line: schedule.Timeline,
    control: Array,
    atol: list[Array] | None,
    params: list[Array],
    *,
    plan: Plan,
    layout: StateLayout,
    kinds: tuple[str, ...],
    param_axes: tuple[int | None, ...] | None,
    unchecked: bool,
) -> tuple[PyTree, Trail[Array]]:
    def one(leaves: list[Array], line: schedule.Timeline, params: list[Array]) -> tuple:
        y0 = layout.flatten(leaves)
        if atol is None:
            floor = default_atol(y0, line.doses[1] if line.doses else y0[None])
        else:
            both = [x * (1 + 1j) if c else x for x, c in zip(atol, layout.complex, strict=True)]
            floor = jnp.maximum(layout.flatten(both), jnp.finfo(layout.dtype).tiny)
        valid = schedule.times_are_valid(line) if unchecked else None
        if valid is not None:
            y0 = jnp.where(valid, y0, jnp.nan)
            line = line._replace(saves=jnp.where(valid, line.saves, 0))
        stops, jumps, rows = schedule.merge(line, kinds, layout.size)
        floor, tuning = jax.lax.stop_gradient((floor, control))
        problem = Problem(y0, line.saves, stops, jumps, rows, tuning, floor, tuple(params))
        ys, trail = solve_one(plan, problem)
        if line.doses:
            seen = schedule.add_seen_doses(ys, line)
            ys = jnp.where(trail.status == Status.OK.value, seen, jax.lax.stop_gradient(seen))
        if valid is not None:
            trail = trail._replace(status=jnp.where(valid, trail.status, Status.BAD_TIMES.value))
        return layout.unflatten(ys), trail._replace(stiff=trail.stiff.astype(bool))

    if param_axes is None:
        return one(y0, line, params)
    ranks = jax.tree.map(lambda _: 1, line)._replace(t0=0, doses=line.doses and (1, 2, 1))
    line_axes = jax.tree.map(lambda x, rank: 0 if x.ndim > rank else None, line, ranks)
    return jax.vmap(one, (0, line_axes, list(param_axes)))(y0, line, params)
