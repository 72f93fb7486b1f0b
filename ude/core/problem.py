"""The form in which both engines receive a solve.

An engine knows nothing of pytrees, inputs, doses or break points. It sees a flat state, times
counted from the start (all negative in a backward solve), and *stops*: times on which a step must
land. Crossing stop `k` adds `jumps[k]` to the state and hands the right-hand side `rows[k + 1]`.
A value saved at a stop's own time is taken before the crossing.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.core.delays import at_rest
from ude.core.mass import Rows

T = TypeVar("T")

STIFF = -1
"""The status with which an explicit method hands a trajectory to the stiff one."""

SLIDES = -2
"""The status with which a kernel hands a trajectory to one with room for more sliding surfaces."""


class Operands(NamedTuple, Generic[T]):
    """One trajectory's operands, or one fact about each of them."""

    y0: T  # (D,)
    saves: T  # (T,)
    stops: T  # (K,)
    jumps: T  # (K, D)
    rows: T  # (K + 1, M)
    control: T  # rtol, dt or 0, and the rtol of a tangent
    atol: T  # (D,)
    params: tuple[T, ...]

    def tables(self) -> list[T]:
        """All but the parameters."""
        return [self.y0, self.saves, self.stops, self.jumps, self.rows, self.control, self.atol]

    def row_at(self: "Operands[Array]", time: Any) -> Array:
        """The row with which a value is saved at that time."""
        stops = jnp.abs(self.stops)
        return self.rows[jnp.sum((stops < jnp.abs(time)) | (stops == 0))]

    def flat(self) -> list[T]:
        return [*self.tables(), *self.params]

    @staticmethod
    def of(items: Sequence[T]) -> "Operands[T]":
        return Operands(*items[:7], tuple(items[7:]))  # pyright: ignore[reportCallIssue]


class SolveStats(NamedTuple, Generic[T]):
    """How a solve went. Derivatives follow it as far as it got."""

    status: T
    steps: T
    attempts: T
    tier: T
    """Which of the engine's ways to solve it took. The remainder by the number of methods is the
    method."""
    saved: T
    fired: T
    """How many saves it reached, and how many events it logged."""


class Path(NamedTuple, Generic[T]):
    """What a solve gives, or its derivative."""

    ys: T  # (T, D)
    log: T  # (max_events, D + 2): state, time and index. Rows past `fired` hold anything.


class Operand(NamedTuple):
    """A value for `groups` x `members` trajectories; an axis of length 1 is broadcast."""

    value: Array
    own: bool
    """Whether each member has its own value and gradient. If not, its group shares them."""


@dataclass(frozen=True)
class Field:
    """A traced function of `(time, y, row, *params)`, such as dy/dt, that captures no value."""

    key: Hashable
    jaxpr: Any = field(compare=False, repr=False)
    function: Callable[..., Sequence[Array]] = field(compare=False, repr=False)
    rules: str = ""
    """A digest of the user's own derivative rules in it, which its jaxpr does not show."""
    first: int = 0
    """Where its own parameters begin among those of the problem."""
    mass: Rows = ()
    """A singular matrix by which dy/dt is multiplied to give it."""
    lags: int = 0
    """How many delays it has. For each, its row has a piece of the past beyond the problem's."""

    def __call__(self, time: Array, y: Array, row: Array, params: Sequence[Array]) -> Array:
        return self.function(*self.arguments(time, y, row, params))[0]

    def arguments(self, time: Array, y: Array, row: Array, params: Sequence[Array]) -> list[Array]:
        """Its own part of the row and of the parameters."""
        avals = self.jaxpr.in_avals
        return [
            time,
            y,
            row[: avals[2].shape[0]],
            *params[self.first : self.first + len(avals) - 3],
        ]

    def resting(self, row: Array, y: Array) -> Array:
        """A problem's row, with a past in which the state has always been `y`."""
        return jnp.append(row, at_rest(y, self.lags)) if self.lags else row

    @property
    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in self.jaxpr.in_avals]

    @property
    def dtype(self) -> np.dtype:
        return self.jaxpr.in_avals[1].dtype

    @property
    def size(self) -> int:
        return self.jaxpr.in_avals[1].shape[0]


class Trigger(NamedTuple):
    """A traced `Event`."""

    condition: Field
    reset: Field | None
    direction: int
    """The side of zero to which the condition must go, or 0 for either."""
    stop: bool


class Noise(NamedTuple):
    """Of a model whose rates are those of a whole noisy step."""

    scheme: str
    first: int
    """Where its keys lie among the parameters."""
    bridged: bool
    """Whether a save or a stop may lie inside a step of `dt`."""


@dataclass(frozen=True)
class Plan:
    """All that is static about a solve."""

    field: Field
    engine: str
    methods: tuple[Any, ...]
    """One method, or an explicit one and the stiff one that takes over where it is needed."""
    fixed: bool
    max_steps: int
    probing: bool = False
    """Whether to leave a stiff trajectory with the status `STIFF`, and not run the stiff method."""
    events: tuple[Trigger, ...] = ()
    max_events: int = 0
    verified: bool = False
    """Whether the tolerances are tightened until two solves agree."""
    has_breaks: bool = False
    follows: bool = False
    """Whether each state's `atol` follows its size. The problem's `atol` is then a first guess."""
    differentiated: bool = False
    slopes: bool = False
    """Whether the rates are saved in place of the states."""
    noise: Noise | None = None
    """With it, steps end at the multiples of `dt`, also after a landing."""
    devices: tuple[Any, ...] = ()
    """Those that a large batch may spread to, beyond the ones that its program has anyway."""

    def path_shapes(self, saves: int) -> Path[tuple[int, int]]:
        """Of one trajectory."""
        return Path((saves, self.field.size), (self.max_events, self.field.size + 2))
