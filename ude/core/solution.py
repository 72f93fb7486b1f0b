"""What a solve returns."""

import enum
from typing import Any

import equinox as eqx
import jax.core
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree


class Status(enum.IntEnum):
    """How one trajectory ended. Members compare equal to the entries of an array of statuses."""

    OK = 0
    STEP_LIMIT = 1
    STEP_TOO_SMALL = 2
    NOT_FINITE = 3
    BAD_TIMES = 4
    STOPPED = 5
    """By an event. This is no failure."""
    EVENT_LIMIT = 6
    INACCURATE = 7
    """With `verify`, no two solves agreed, down to the finest tolerance that the floats hold."""

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


def succeeded(status: Any) -> Any:
    return (status == Status.OK.value) | (status == Status.STOPPED.value)


class EventLog(eqx.Module):
    """The events that fired, in order. Past `count`, times and states are NaN."""

    ts: Float[Array, "*n e"]
    ys: PyTree[Float[Array, "..."]]
    """The state just before each reset."""
    index: Int[Array, "*n e"]
    """Which of the given events it was, or -1."""

    @property
    def count(self) -> Int[Array, "*n"]:
        return (self.index >= 0).sum(-1)


class Solution(eqx.Module):
    """The states at the save times, and how each trajectory's solve went.

    A failed trajectory holds NaN from its failure on, with derivatives of zero. One that an
    event stopped holds its last state from then on.
    """

    ts: Float[ArrayLike, "*#n t"]
    ys: PyTree[Float[Array, "..."]]
    steps: Int[Array, "*n"]
    """Accepted steps."""
    stiff: Bool[Array, "*n"]
    """Whether a trajectory was found to be stiff, and so was solved by the stiff method."""
    _status: Int[Array, "*n"]
    engine: str = eqx.field(static=True)
    reason: str = eqx.field(static=True)
    """Why this engine ran."""
    _methods: tuple[str, ...] = eqx.field(static=True)
    events: EventLog | None = None

    @property
    def ok(self) -> Bool[Array, "*n"]:
        return succeeded(self._status)

    @property
    def status(self) -> Status | Int[Array, "*n"]:
        """A `Status` for one trajectory; their integer values for many, or inside `jit`."""
        if isinstance(self._status, jax.core.Tracer) or self._status.ndim:
            return self._status
        return Status(int(self._status))

    @property
    def method(self) -> str:
        """The method that ran, such as "tsit5", or "tsit5+rodas5p" if only some were stiff."""
        if isinstance(self.stiff, jax.core.Tracer):
            return " or ".join(self._methods)
        stiff = np.asarray(self.stiff)
        if not stiff.any():
            return self._methods[0]
        return self._methods[-1] if stiff.all() else "+".join(self._methods)
