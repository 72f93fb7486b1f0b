"""Solve an ensemble and keep only a running summary of each trajectory. It has no derivatives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ude.core.problem import Operand, Operands, Plan
from ude.core.solution import Status
from ude.kernel.engine import FusedEngine, hands_over
from ude.kernel.program import Fold
from ude.kernel.target import MOST_STATES, is_on_grid
from ude.solving import options
from ude.solving.choice import make_plan, platform_of, read_method
from ude.solving.solve import solve_ensemble
from ude.solving.state import StateLayout
from ude.solving.tolerances import default_atol
from ude.solving.trace import Model, Tracing

Update = Callable[[Array, Array, Array], Array]

_BLOCK = 2**24  # numbers that are stored at a time, where a kernel cannot do the summing up


class Reduced(NamedTuple):
    summaries: Float[Array, "n s"]
    status: Int[Array, " n"]
    engine: str


class Reducer:
    """Solves one model many times, and traces it once."""

    def __init__(
        self, model: Model, like: Float[ArrayLike, "n d"], args: PyTree, **given: Any
    ) -> None:
        """`like` shows the states' size and type. `given` holds options of `solve_ensemble`."""
        self.model, self.args, self.given = model, args, given
        self.layout = StateLayout.of(like, batch_axes=1)
        self._t0 = np.zeros((), self.layout.dtype)
        trace = Tracing(self.layout, args, self._t0, None, has_breaks=False, ensemble=True)
        self._traced = (trace(model), trace.params, trace.axes)

    def __call__(
        self,
        y0s: Float[Array, "n d"],
        ts: Float[np.ndarray, " t"],
        update: Update,
        summaries: Float[Array, "n s"],
    ) -> Reduced:
        """Starts at `ts[0]`, and calls `update(time since then, y, summary)` at each later time."""
        (field, params, axes), given, layout = self._traced, self.given, self.layout
        steps, dt = options.read_max_steps(given.get("max_steps")), given.get("dt")
        engine, method = (
            given.get("engine", "auto"),
            read_method(given.get("method"), dt is not None),
        )
        plan, _ = make_plan(field, engine, method, dt is not None, steps, y0s)
        large = field.size > MOST_STATES or (platform_of(y0s) == "cpu" and is_on_grid(field, False))
        large |= hands_over(plan, "cuda" if platform_of(y0s) == "gpu" else "cpu")
        folds = plan.engine == "fused" and not large and given.get("breaks") is None
        if not folds:
            found = _in_blocks(self.model, y0s, ts, self.args, update, summaries, given)
            return Reduced(*found, plan.engine)
        plan = dataclasses.replace(plan, follows=given.get("atol") is None)
        control = options.read_control(given.get("rtol"), dt, layout.dtype)
        atol = options.read_atol(given.get("atol"), layout)
        saves = (ts[1:] - ts[0]).astype(layout.dtype)
        params = [np.asarray(ts[0], layout.dtype) if x is self._t0 else x for x in params]
        params = jax.device_put(params, y0s.device)
        operands = (y0s, summaries, saves, control, atol and atol[0], params)
        fold = Fold(update, summaries.shape[1])
        summaries, status = _fused(*operands, plan, fold, tuple(axes), platform_of(y0s))
        return Reduced(summaries, status, plan.engine)


@functools.partial(jax.jit, static_argnums=(6, 7, 8, 9))
def _fused(
    y0s: Array,
    summaries: Array,
    saves: Array,
    control: Array,
    atol: Array | None,
    params: list[Array],
    plan: Plan,
    fold: Fold,
    axes: tuple[int | None, ...],
    platform: str,
) -> tuple[Array, Array]:
    def operand(value: Any, own: bool = False) -> Operand:
        return Operand(jnp.asarray(value)[None] if own else jnp.asarray(value)[None, None], own)

    if atol is None:
        floor = operand(jax.vmap(default_atol)(jnp.abs(y0s)), True)
    else:
        tiny = jnp.finfo(y0s.dtype).tiny
        floor = operand(jnp.maximum(jnp.broadcast_to(atol, y0s.shape[1:]).astype(y0s.dtype), tiny))
    none = operand(jnp.zeros(0, y0s.dtype))
    start = operand(jnp.hstack([y0s, summaries]), True)
    weights = tuple(operand(x, axis is not None) for x, axis in zip(params, axes, strict=True))
    problem = Operands(start, operand(saves), none, none, none, operand(control), floor, weights)
    engine = FusedEngine(
        plan, "cuda" if platform == "gpu" else platform, 1, len(y0s), long=True, folds=True
    )
    path, stats = engine.solve(problem, fold)
    return path.ys[0], stats.status[0]


def _in_blocks(
    model: Model,
    y: Array,
    ts: np.ndarray,
    args: PyTree,
    update: Update,
    summaries: Array,
    given: dict[str, Any],
) -> tuple[Array, Array]:
    status, length = jnp.zeros(len(y), jnp.int32), max(1, _BLOCK // y.size)
    for first in range(1, len(ts), length):
        times = ts[first : first + length]
        sol = solve_ensemble(model, y, times, args, t0=ts[first - 1], **given)
        summaries = _absorb(update, summaries, (times - ts[0]).astype(y.dtype), sol.ys)
        y, status = sol.ys[:, -1], jnp.where(status == Status.OK.value, sol.status, status)
    return summaries, status


@functools.partial(jax.jit, static_argnums=0)
def _absorb(update: Update, summaries: Array, times: Array, ys: Array) -> Array:
    def one(summary: Array, ys: Array) -> Array:
        return jax.lax.scan(lambda old, new: (update(*new, old), None), summary, (times, ys))[0]

    return jax.vmap(one)(summaries, ys)
