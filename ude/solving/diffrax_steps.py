"""A wrapper that makes a diffrax solver cross stops, watch for stiffness and guard gradients."""

# Pyright misreads the abstract variables and the enumerations of Equinox.
# pyright: reportIncompatibleVariableOverride=false, reportIncompatibleMethodOverride=false
# pyright: reportArgumentType=false, reportCallIssue=false

from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from diffrax import RESULTS
from jaxtyping import Array

from ude.core import stiffness

# diffrax has no result that means "stiff", so one that no explicit method returns stands in.
FOUND_STIFF = RESULTS.singular


class CrossingState(NamedTuple):
    inner: Any
    crossed: Array
    evidence: Array
    steps: Array


class Crossing(diffrax.AbstractWrappedSolver):
    """Applies the jumps and the row of the segment that a step starts in."""

    solver: diffrax.AbstractSolver
    stops: Array
    end: Array
    rtol: Array
    atol: Array
    guarded: bool = eqx.field(static=True)
    watch: bool = eqx.field(static=True)

    @property
    def term_structure(self) -> Any:
        return diffrax.AbstractTerm

    @property
    def interpolation_cls(self) -> Any:
        return self.solver.interpolation_cls

    @property
    def root_finder(self) -> Any:
        return self.solver.root_finder  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def scan_kind(self) -> Any:
        return self.solver.scan_kind  # pyright: ignore[reportAttributeAccessIssue]

    def order(self, terms: Any) -> Any:
        return self.solver.order(terms)

    def error_order(self, terms: Any) -> Any:
        return self.solver.error_order(terms)

    def enter(self, time: Any, y: Array, args: tuple, crossed: Any) -> tuple[Array, tuple, Any]:
        sign, jumps, rows, params = args
        if not len(self.stops):
            return y, args, crossed
        now = jnp.searchsorted(self.stops, time, side="right").astype(jnp.int32)
        y = y + jnp.where(now > crossed, jumps[now - 1], 0)
        return y, (sign, None, rows[now][None], params), now

    def func(self, terms: Any, t0: Any, y0: Array, args: tuple) -> Array:
        y0, args, _ = self.enter(t0, y0, args, 0)
        return self.solver.func(terms, t0, y0, args)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Array, args: tuple) -> CrossingState:
        zero = jnp.int32(0)
        y0, args, _ = self.enter(t0, y0, args, zero)
        return CrossingState(self.solver.init(terms, t0, t1, y0, args), zero, zero, zero)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any, state: Any, made_jump: Any
    ) -> tuple:
        # Under vmap a finished trajectory is still stepped, and its result thrown away.
        t0, t1 = jnp.minimum(t0, self.end), jnp.minimum(t1, self.end)
        y0, args, crossed = self.enter(t0, y0, args, state.crossed)
        if len(self.stops):
            made_jump = crossed > state.crossed
        inner = state.inner
        if inner is not None and not isinstance(self.solver, diffrax.AbstractRungeKutta):
            # To diffrax `made_jump` is a jump of the rate only: these keep their earlier states.
            fresh = self.solver.init(terms, t0, t1, y0, args)
            inner = jax.tree.map(lambda a, b: jnp.where(made_jump, a, b), fresh, inner)
        fixed = (self.solver, terms, t0, t1, made_jump, self.rtol, self.atol)
        take = _guarded_step if self.guarded else _plain_step
        y1, error, dense, inner, result = take((y0, args, inner), fixed)
        evidence = state.evidence
        if self.watch:
            pinned = _is_pinned(dense["k"], self.atol + self.rtol * jnp.abs(y1))
            evidence = jnp.clip(evidence + jnp.where(pinned, 1, -1), 0, stiffness.EVIDENCE)
            worth = jnp.maximum(stiffness.steps_left(len(y0)), stiffness.TIMES_SPENT * state.steps)
            stiff = (evidence == stiffness.EVIDENCE) & (self.end - t1 > worth * (t1 - t0))
            result = RESULTS.where(stiff, FOUND_STIFF, result)
        state = CrossingState(inner, crossed, evidence.astype(jnp.int32), state.steps + 1)
        return y1, error, dense, state, result


def _is_pinned(k: Array, scale: Array) -> Array:
    *_, sixth, seventh = diffrax.Tsit5.tableau.a_lower
    apart = (seventh - np.append(sixth, 0)).astype(k.dtype)
    states = jnp.sum(apart[:, None] * k[:6], axis=0)
    return optx.rms_norm((k[6] - k[5]) / scale) > stiffness.PINNED * optx.rms_norm(states / scale)


def _plain_step(moving: tuple, fixed: tuple) -> tuple:
    (y0, args, state), (solver, terms, t0, t1, made_jump, *_) = moving, fixed
    return solver.step(terms, t0, t1, y0, args, state, made_jump)


@eqx.filter_custom_jvp
def _guarded_step(moving: tuple, fixed: tuple) -> tuple:
    return _plain_step(moving, fixed)


@_guarded_step.def_jvp
def _guarded_step_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Differentiate a step of no length in place of a wild one.

    A rejected step gets a cotangent of zero, but zero times its NaNs would spoil the gradient.
    """
    moving, (solver, terms, t0, t1, made_jump, rtol, atol) = primals
    trial = _plain_step(*primals)
    size = jnp.maximum(jnp.abs(moving[0]), jnp.abs(trial[0]))
    tame = optx.rms_norm(trial[1] / (atol + rtol * size)) < 2
    fixed = (solver, terms, t0, jnp.where(tame, t1, t0), made_jump)
    _, slopes = eqx.filter_jvp(lambda moving: _plain_step(moving, fixed), (moving,), tangents[:1])
    return trial, slopes
