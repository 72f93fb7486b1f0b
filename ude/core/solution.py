"""What a solve returns."""

import enum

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

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Solution(eqx.Module):
    """The states at the save times, and how each trajectory's solve went.

    A failed trajectory holds NaN from its failure on, and all its derivatives are zero.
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

    @property
    def ok(self) -> Bool[Array, "*n"]:
        return self._status == Status.OK.value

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
