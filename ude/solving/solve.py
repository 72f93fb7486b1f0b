"""`solve` and `solve_ensemble`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree, Real

from ude.core.errors import InputError, check_not_forked
from ude.core.forcing import Doses, Event, Input, SelfTimed
from ude.core.problem import STIFF, Operands, Plan, SolveStats
from ude.core.solution import EventLog, Solution, Status
from ude.core.tableaus import CHORD
from ude.kernel.runtime import as_interrupt
from ude.solving import constraints, devices, events, options, schedule, tolerances
from ude.solving.choice import make_plan, method_name, platform_of, read_method
from ude.solving.delays import with_delays
from ude.solving.devices import free_devices
from ude.solving.events import read_events
from ude.solving.noise import MOST_FLOAT32_CELLS, with_bridges, with_noise
from ude.solving.primitives import solve_one
from ude.solving.state import StateLayout, as_array, is_traced
from ude.solving.times import check_clock, read_timeline, span_of
from ude.solving.tolerances import solve_verified
from ude.solving.trace import Model, Tracing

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
    events: Event | Sequence[Event] | None = None,
    noise: Model | None = None,
    key: PRNGKeyArray | None = None,
    mass: Real[ArrayLike, "*d d"] | None = None,
    method: "str | AbstractSolver | None" = None,
    rtol: Real[ArrayLike, ""] | None = None,
    atol: PyTree[ArrayLike] | None = None,
    dt: Real[ArrayLike, ""] | None = None,
    verify: bool = False,
    max_steps: int | None = None,
    max_events: int | None = None,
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
        breaks: Times on which steps land, beside the switches that the trace shows.
        events: An `Event` or a list of them, which reset the state or stop the solve.
        noise: Makes it the Ito equation `dy = model dt + noise(t, y, args) dW`, which needs `key`
            and `dt`. Its result has the state's shapes, for independent noise on each entry, or
            one more last axis, which runs over shared Wiener processes.
        mass: A constant matrix, or its diagonal, that makes it `mass @ dy/dt = model(t, y, args)`.
            If it is singular, `y0` is moved to meet the constraints that this implies.
        method: "tsit5", "dopri5", "dopri8", "bosh3", "rk4", "euler", "rodas5p", "kvaerno5" or a
            diffrax solver. By default "tsit5", and a stiff method for a trajectory that turns out
            to be stiff. With noise, "heun" (the default), "euler" or "sra1".
        rtol: By default 1e-6 in float64 and 1e-4 in float32.
        atol: A number, or one for each state. By default 1e-8 in float64 and 1e-6 in float32,
            times the largest size that the state has had, if that is below 1.
        dt: A fixed step size, counted afresh from each time that a step must land on.
        verify: Whether to solve again, each time ten times tighter, until the saved values agree
            to `rtol` and `atol`. Without it, those bound only the error of each step.
        max_steps: The limit on attempted steps. By default a million.
        max_events: The limit on the events that fire. By default 256.
        engine: "fused" raises an error where "auto" would turn to the diffrax engine.
    """
    given = (t0, inputs, doses, breaks, events, noise, key, mass, method, rtol, atol, dt, verify)
    return _solve(model, y0, ts, args, *given, max_steps, max_events, engine)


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
    events: Event | Sequence[Event] | None = None,
    noise: Model | None = None,
    key: PRNGKeyArray | None = None,
    mass: Real[ArrayLike, "*d d"] | None = None,
    method: "str | AbstractSolver | None" = None,
    rtol: Real[ArrayLike, ""] | None = None,
    atol: PyTree[ArrayLike] | None = None,
    dt: Real[ArrayLike, ""] | None = None,
    verify: bool = False,
    max_steps: int | None = None,
    max_events: int | None = None,
    engine: Engine = "auto",
) -> Solution:
    """Solve N trajectories of one model, each with its own steps and status.

    Every leaf of `y0s` and of `args` has a leading axis N; what the trajectories share belongs in
    the model. `ts`, `t0`, `breaks`, inputs and doses may have that axis too. Pad a ragged row of
    `ts` with its last time. The options are those of `solve`. Trajectory `i` takes its noise from
    `jax.random.fold_in(key, i)`, or from `key[i]` if N keys are given.
    """
    given = (t0, inputs, doses, breaks, events, noise, key, mass, method, rtol, atol, dt, verify)
    return _solve(model, y0s, ts, args, *given, max_steps, max_events, engine, ensemble=True)


def _solve(
    model: Model,
    y0: PyTree,
    ts: Any,
    args: PyTree,
    t0: Any,
    inputs: PyTree,
    doses: Doses | None,
    breaks: Any,
    events: Any,
    noise: Any,
    key: Any,
    mass: Any,
    method: Any,
    rtol: Any,
    atol: Any,
    dt: Any,
    verify: bool,
    max_steps: int | None,
    max_events: int | None,
    engine: str,
    ensemble: bool = False,
) -> Solution:
    check_not_forked()
    y0 = jax.tree.map(lambda leaf: as_array(leaf, "y0"), y0)
    layout = StateLayout.of(y0, batch_axes=int(ensemble))
    n = _ensemble_size(y0, args) if ensemble else None
    signals, signal_tree = jax.tree.flatten(inputs, is_leaf=lambda x: isinstance(x, Input))
    if isinstance(model, SelfTimed):
        events = model.events() if events is None else events
        mass = model.mass() if mass is None else mass
        if breaks is None:
            breaks = model.breaks(args, *span_of(ts, t0, n), ensemble=ensemble)
    line, kinds = read_timeline(ts, t0, signals, doses, breaks, layout, n)
    control, atol = options.read_control(rtol, dt, layout.dtype), options.read_atol(atol, layout)
    trace = Tracing(
        layout, args, line.t0, signal_tree.unflatten(kinds), bool(line.breaks), ensemble, True
    )
    field, steps, scheme = trace(model), options.read_max_steps(max_steps), None
    if any(value is line.t0 for value in trace.params):  # the model reads the time
        check_clock(line.t0, line.saves, layout.dtype)
    field, line = with_delays(field, line, trace)
    if mass is not None:
        field = constraints.with_mass(field, mass, bool(line.doses))
    if noise is not None or key is not None:
        field, scheme = with_noise(field, noise, key, method, dt, n, line, trace)
        steps = min(steps, MOST_FLOAT32_CELLS) if layout.dtype == np.float32 else steps
    triggers, most = read_events(events, max_events, trace)
    if verify and (dt is not None or triggers):
        raise InputError("verify=True cannot go with dt, noise or events. Leave one out.")
    method = CHORD if scheme else read_method(method, dt is not None)
    plan, reason = make_plan(field, engine, method, dt is not None, steps, y0, triggers)
    plan = dataclasses.replace(
        plan,
        max_events=most,
        verified=bool(verify),
        has_breaks=trace.has_breaks,
        follows=atol is None,
        noise=scheme,
    )
    operands = (jax.tree.leaves(y0), line, control, atol, trace.params)
    if devices := free_devices(operands):
        plan = dataclasses.replace(plan, devices=devices)
    launch = functools.partial(
        run,
        *operands,
        layout=layout,
        kinds=kinds,
        param_axes=tuple(trace.axes) if ensemble else None,
        unchecked=is_traced(line),
    )
    ys, stats, log = _launched(launch, plan, operands)
    return Solution(
        as_array(ts, "ts"),
        ys,
        stats.steps,
        stats.tier,
        stats.status,
        plan.engine,
        reason,
        (scheme.scheme,) if scheme else tuple(map(method_name, plan.methods)),
        log,
    )


def _launched(launch: Callable[..., tuple], plan: Plan, operands: Any) -> tuple:
    if plan.methods[1:] == ("kvaerno5",) and not is_traced(operands):
        # An implicit solver is slow to compile, so first see whether it is needed.
        result = _awaited(launch, dataclasses.replace(plan, probing=True), operands)
        if not is_traced(result[1]) and not (result[1].status == STIFF).any():
            return result
    return _awaited(launch, plan, operands)


def _awaited(launch: Callable[..., tuple], plan: Plan, operands: Any) -> tuple:
    if plan.engine == "fused" and not is_traced(operands) and platform_of(operands[0]) == "cpu":
        # Waiting here lets Ctrl-C come out as a `KeyboardInterrupt`.
        with as_interrupt():
            result = launch(plan=plan)
            return result if is_traced(result) else jax.block_until_ready(result)
    return launch(plan=plan)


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
def run(
    y0: list[Array],
    line: schedule.Timeline,
    control: Array,
    atol: list[Array] | None,
    params: list[Array],
    *,
    plan: Plan,
    layout: StateLayout,
    kinds: tuple[schedule.Signal, ...],
    param_axes: tuple[int | None, ...] | None,
    unchecked: bool,
) -> tuple[PyTree, SolveStats[Array], EventLog | None]:
    """The stats's `tier` comes back as whether the stiff method took over."""

    def one(leaves: list[Array], line: schedule.Timeline, params: list[Array]) -> tuple:
        y0 = layout.flatten(leaves)
        sizes = tolerances.given_sizes(y0, line.doses[1] if line.doses else y0[None])
        if atol is None:
            floor = tolerances.default_atol(sizes)
        else:
            both = [x * (1 + 1j) if c else x for x, c in zip(atol, layout.complex, strict=True)]
            floor = jnp.maximum(layout.flatten(both), jnp.finfo(layout.dtype).tiny)
        valid = schedule.times_are_valid(line) if unchecked else None
        if valid is not None:
            valid &= (line.saves[-1] >= 0) | (plan.noise is None)
            y0 = jnp.where(valid, y0, jnp.nan)
            line = line._replace(saves=jnp.where(valid, line.saves, 0))
        beyond = plan.noise and line.saves > plan.max_steps * control[1]
        if beyond is not None:  # The steps that would only run into the limit are spared.
            last = jnp.max(jnp.where(beyond, 0, line.saves))
            line = line._replace(saves=jnp.where(beyond, last, line.saves))
        forcing = (line, kinds)
        if plan.noise and plan.noise.bridged:
            forcing = with_bridges(*forcing, plan.noise, params)
        stops, jumps, rows = schedule.merge(*forcing, layout.size)
        floor, tuning = jax.lax.stop_gradient((floor, control))
        problem = Operands(y0, line.saves, stops, jumps, rows, tuning, floor, tuple(params))
        if plan.field.mass:
            problem = problem._replace(y0=constraints.consistent_start(plan.field, problem))
        (ys, rows), stats = (solve_verified if plan.verified else solve_one)(plan, problem)
        log = None
        if plan.events:
            log, line = events.read_log(rows, stats, line, layout)
        if line.doses:
            ys = jnp.where(jnp.isnan(ys), ys, schedule.add_seen_doses(ys, line))
            ys = constraints.consistent_saves(plan.field, problem, ys) if plan.field.mass else ys
        if beyond is not None:
            beyond &= stats.status == Status.OK.value
            ys = jnp.where(beyond[:, None], jnp.nan, ys)
            stats = stats._replace(
                status=jnp.where(beyond[-1], Status.STEP_LIMIT.value, stats.status)
            )
        if valid is not None:
            stats = stats._replace(status=jnp.where(valid, stats.status, Status.BAD_TIMES.value))
        return layout.unflatten(ys), stats._replace(tier=stats.tier % len(plan.methods) > 0), log

    if param_axes is None:
        return one(y0, line, params)
    ranks = jax.tree.map(lambda _: 1, line)._replace(t0=0, doses=line.doses and (1, 2, 1))
    ranks = ranks._replace(knots=((1, 2),) * len(kinds))
    line_axes = jax.tree.map(lambda x, rank: 0 if x.ndim > rank else None, line, ranks)
    axes = ([0] * len(y0), line_axes, list(param_axes))
    return jax.vmap(one, axes)(*devices.align((y0, line, params), axes))
