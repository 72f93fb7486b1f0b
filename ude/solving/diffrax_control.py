"""The step size controller of the diffrax engine."""

# Pyright misreads the abstract variables and the enumerations of Equinox.
# pyright: reportIncompatibleVariableOverride=false, reportIncompatibleMethodOverride=false
# pyright: reportArgumentType=false, reportCallIssue=false

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from diffrax import RESULTS
from jaxtyping import Array

from ude.solving.diffrax_rest import Rest, RestRule
from ude.solving.diffrax_steps import FOUND_STIFF


class LandingState(NamedTuple):
    pid: Any
    step: Array
    """The step size that error control asked for, before it was cut to land."""
    base: Array
    taken: Array
    """With a fixed step, how many have been taken since the last landing, at `base`."""
    rest: Rest


class Landing(diffrax.AbstractAdaptiveStepSizeController):
    """Fixed or PID-controlled steps, cut to land exactly on the given times.

    The solve is given an end far `beyond` the true one, to which this controller skips when it is
    done. diffrax stretches a step that ends near its end, and could pass a stop in doing so.
    """

    rtol: Array
    atol: Array
    dt: Array
    landings: Array
    end: Array
    beyond: Array
    first: Array
    """The size of the first adaptive step."""
    fixed: bool = eqx.field(static=True)
    resting: RestRule | None = eqx.field(static=True)

    @property
    def norm(self) -> Callable[[Array], Array]:
        return _norm

    @property
    def pid(self) -> diffrax.PIDController:
        return diffrax.PIDController(self.rtol, self.atol)

    def wrap(self, direction: Any) -> "Landing":
        return self

    def limit(self, start: Array) -> Array:
        index = jnp.searchsorted(self.landings, start, side="right")
        return jnp.minimum(self.landings[jnp.minimum(index, len(self.landings) - 1)], self.end)

    def aim(self, start: Array, state: LandingState) -> Array:
        limit = self.limit(start)
        if self.fixed:
            target = state.base + (state.taken + 1) * self.dt
            return jnp.where(target >= limit * (1 - 4 * jnp.finfo(limit.dtype).eps), limit, target)
        return jnp.where(start + 1.01 * state.step >= limit, limit, start + state.step)

    def init(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: Any,
        dt0: Any,
        args: Any,
        func: Any,
        error_order: Any,
    ) -> tuple[Array, LandingState]:
        pid, step, rest = None, self.dt, Rest(jnp.full_like(self.end, jnp.inf), jnp.bool_(False))
        if self.resting is not None:
            start = jax.lax.stop_gradient((y0, self.end, self.rtol, self.atol))
            frozen = jax.lax.stop_gradient(args)
            rest = self.resting.probe(lambda t, y: func(terms, t, y, frozen), *start)
        if not self.fixed:
            step = jnp.minimum(self.first, rest.limit(0.0))
            _, pid = self.pid.init(terms, t0, t1, y0, step, args, func, error_order)
        state = LandingState(pid, step, jnp.zeros_like(step), jnp.int32(0), rest)
        return self.aim(jnp.zeros_like(step), state), state

    def adapt_step_size(
        self, t0: Any, t1: Any, y0: Any, y1: Any, args: Any, error: Any, order: Any, state: Any
    ) -> tuple:
        y0, y1, error = jax.lax.stop_gradient((y0, y1, error))
        finite, landed = jnp.isfinite(y1).all(), t1 >= self.limit(t0)
        if self.fixed:
            keep, stuck = finite, ~finite | (t1 <= t0)
            base, taken = jnp.where(landed, t1, state.base), jnp.where(landed, 0, state.taken + 1)
            state = state._replace(base=base, taken=taken)
        else:
            error = jnp.where(finite, error, jnp.inf)
            keep, begins, ends, _, pid, _ = self.pid.adapt_step_size(
                jnp.zeros_like(t0), t1 - t0, y0, jnp.where(finite, y1, y0), args, error, order,
                state.pid,
            )  # fmt: skip
            step = jnp.where(keep & landed, jnp.maximum(ends - begins, state.step), ends - begins)
            # Rounding can make a step longer than was asked, and a retry must still shrink.
            step = jnp.where(keep, step, jnp.minimum(step, 0.9 * state.step))
            if self.resting is not None:
                step = state.rest.shorten(step, t1, y0, y1, self.rtol, self.atol)
            info = jnp.finfo(step.dtype)
            stuck = ~(step > 2 * info.eps * t0 + info.tiny)
            state = state._replace(pid=pid, step=step)
        start = jnp.where(keep, t1, t0)
        done = start >= self.end
        failure = RESULTS.where(finite, RESULTS.dt_min_reached, RESULTS.nonfinite)
        result = RESULTS.where(stuck & ~(done & keep), failure, RESULTS.successful)
        result = RESULTS.where(state.rest.stiff, FOUND_STIFF, result)
        start, target = (jnp.where(done, self.beyond, t) for t in (start, self.aim(start, state)))
        return keep, start, target, False, state, result


def _norm(x: Array) -> Array:
    return optx.rms_norm(x)
