"""Check and trace the events of a solve, and read their log from its result."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ude.core.errors import InputError
from ude.core.forcing import Event
from ude.core.problem import SolveStats, Trigger
from ude.core.solution import EventLog, Status
from ude.solving import options
from ude.solving.schedule import Timeline
from ude.solving.state import StateLayout, as_array
from ude.solving.trace import Tracing

DEFAULT_MAX_EVENTS = 256
_DIRECTIONS = {"both": 0, "up": 1, "down": -1}


def read_events(events: Any, max_events: Any, trace: Tracing) -> tuple[tuple[Trigger, ...], int]:
    """The traced events, and how many may fire."""
    if events is None or (isinstance(events, list | tuple) and not events):
        return (), 0
    if isinstance(events, list | tuple):
        triggers = tuple(_trace(event, f"events[{i}]", trace) for i, event in enumerate(events))
    else:
        triggers = (_trace(events, "events", trace),)
    if max_events is None:
        max_events = 1 if all(trigger.stop for trigger in triggers) else DEFAULT_MAX_EVENTS
    return triggers, options.read_count("max_events", max_events)


def _trace(event: Any, name: str, trace: Tracing) -> Trigger:
    if not isinstance(event, Event):
        raise InputError(
            f"{name} is a {type(event).__name__}. Use ude.Event(condition, reset), or "
            "ude.Event(condition, stop=True)."
        )
    if not callable(event.condition) or not (event.reset is None or callable(event.reset)):
        raise InputError(f"The condition and the reset of {name} must be functions (t, y, args).")
    layout = trace.layout

    def one_number(value: PyTree) -> Array:
        value = as_array(value, f"The condition of {name}")
        if value.size != 1 or value.dtype.kind in "bc":
            raise InputError(
                f"The condition of {name} gives {value.dtype} values of shape {value.shape}. It "
                "must give one real number that crosses zero: write y - 1 in place of y > 1, and "
                "list an event for each condition."
            )
        return jnp.asarray(value, layout.dtype).reshape(())

    def state(value: PyTree) -> Array:
        leaves = layout.match(value, f"The reset of {name}")
        return layout.flatten(leaves)

    direction = _DIRECTIONS[options.choose("direction", event.direction, tuple(_DIRECTIONS))]
    reset = None if event.reset is None else trace(event.reset, state)
    condition = trace(event.condition, one_number)
    return Trigger(condition, reset, direction, bool(event.stop))


def read_log(
    rows: Array, stats: SolveStats[Array], line: Timeline, layout: StateLayout
) -> tuple[EventLog, Timeline]:
    """One trajectory's log, and its timeline without the doses that it never got."""
    fired = jnp.arange(len(rows)) < stats.fired
    if line.doses:
        at, amounts, seen_from = line.doses
        missed = (stats.status == Status.STOPPED.value) & (at >= rows[stats.fired - 1, -2])
        line = line._replace(doses=(at, jnp.where(missed[:, None], 0, amounts), seen_from))
    ts = jnp.where(fired, line.t0 + rows[:, -2], jnp.nan)
    ys = layout.unflatten(jnp.where(fired[:, None], rows[:, :-2], jnp.nan))
    return EventLog(ts, ys, jnp.where(fired, rows[:, -1], -1).astype(jnp.int32)), line
