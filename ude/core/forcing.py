"""What acts on a system from outside: measured inputs, doses and events."""

import abc
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
from jaxtyping import ArrayLike, Int, PyTree, Real

InputKind = Literal["hold", "linear", "cubic"]


class Input(eqx.Module):
    """One measured signal. Steps land on its times, and outside them it keeps its end values.

    `values` is `(K,)`, or `(K, C)` for a vector. In `solve_ensemble`, it and `ts` may have a
    leading axis N, and `(N, K)` always means that. Pad a ragged row by repeating its last time and
    value. Times must not decrease. "cubic" is the not-a-knot spline, which starts anew at a
    repeated time.
    """

    ts: Real[ArrayLike, "*#n k"]
    values: Real[ArrayLike, "*#n k"] | Real[ArrayLike, "*#n k c"]
    kind: InputKind = eqx.field(static=True, default="hold")


class Doses(eqx.Module):
    """Amounts added to the state at given times.

    `amounts` has the state's structure, with the axes of `ts` in front of each leaf. In
    `solve_ensemble`, `ts` is `(K,)`, shared, or `(N, K)`; pad a ragged row with amounts of zero.

    A value saved at a dose's own time is taken before the dose. To take it after, give
    `seen_from`: for each dose, the index of the first save time that includes it. It matters only
    among equal times.
    """

    ts: Real[ArrayLike, "*#n k"]
    amounts: PyTree[Real[ArrayLike, "..."]]
    seen_from: Int[ArrayLike, "*#n k"] | None = None


class Event(eqx.Module):
    """What happens when `condition(t, y, args)`, one number, reaches zero.

    The state becomes `reset(t, y, args)`, if that is given, and with `stop` the solve then ends.
    An event with neither is only recorded. `direction` says whether the condition must be rising
    or falling as the solve goes on. Nothing fires at the start of the solve.
    """

    condition: Callable[[Any, Any, Any], Any]
    reset: Callable[[Any, Any, Any], Any] | None = None
    direction: Literal["both", "up", "down"] = eqx.field(static=True, default="both", kw_only=True)
    stop: bool = eqx.field(static=True, default=False, kw_only=True)


class SelfTimed(eqx.Module):
    """A model that knows its breaks, events and mass. A solve takes those that it is not given."""

    @abc.abstractmethod
    def __call__(self, t: Any, y: Any, args: Any, /) -> Any: ...

    @abc.abstractmethod
    def breaks(self, args: PyTree, start: Any, end: Any, *, ensemble: bool) -> Any:
        """Between two times, or None. In an ensemble, `args` has a leading axis."""

    @abc.abstractmethod
    def events(self) -> list[Event]: ...

    def mass(self) -> Any:
        return None
