"""Check and trace the events of a solve, and read their log from its result."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ude.core.errors import InputError
from ude.core.forcing import Event
from ude.core.problem import Field, Plan, Trigger
from ude.core.solution import EventLog, Status
from ude.solving import options
from ude.solving.choice import make_plan
from ude.solving.schedule import Timeline
from ude.solving.state import StateLayout, as_array
from ude.solving.trace import Tracing

DEFAULT_MAX_EVENTS = 256
_DIRECTIONS = {"both": 0, "up": 1, "down": -1}


def plan_events(
    field: Field,
    engine: str,
    method: Any,
    fixed: bool,
    max_steps: int,
    events: Any,
    max_events: Any,
    trace: Tracing,
) -> tuple[Plan, str]:
    """The plan, and the reason for its engine."""
    reason = options.refuse_fused(engine, "events")
    plan, _ = make_plan(field, "diffrax", method, fixed, max_steps, None)
    if isinstance(events, list | tuple):
        triggers = tuple(_trace(event, f"events[{i}]", trace) for i, event in enumerate(events))
    else:
        triggers = (_trace(events, "events", trace),)
    if max_events is None:
        max_events = 1 if all(trigger.stop for trigger in triggers) else DEFAULT_MAX_EVENTS
    limit = options.read_count("max_events", max_events)
    return dataclasses.replace(plan, events=triggers, max_events=limit), reason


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
    condition = _exact_at_start(condition) if trace.has_breaks else condition
    return Trigger(condition, reset, direction, bool(event.stop))


def _exact_at_start(field: Field) -> Field:
    """A row's first two cells keep the time off the breaks, so t > 0 would hold from the start."""

    def function(time: Array, y: Array, row: Array, *params: Array) -> Any:
        free = row.at[:2].set(jnp.array([-jnp.inf, jnp.inf], row.dtype))
        return field.function(time, y, jnp.where(time == 0, free, row), *params)

    return dataclasses.replace(field, key=(field.key, "exact at start"), function=function)


def read_result(
    result: Array, status: Array, line: Timeline, layout: StateLayout
) -> tuple[Array, EventLog, Timeline]:
    """One trajectory's saved states, its log, and its timeline without the doses it never got."""
    ys, rows = result[: len(line.saves), :-2], result[len(line.saves) :]
    times, fired = rows[:, -2], rows[:, -1] >= 0
    if line.doses:
        at, amounts, seen_from = line.doses
        end = jnp.max(jnp.where(fired, times, 0))
        missed = (status == Status.STOPPED.value) & (at >= end)
        line = line._replace(doses=(at, jnp.where(missed[:, None], 0, amounts), seen_from))
    ts = jnp.where(fired, line.t0 + times, jnp.nan)
    index = jnp.where(fired, rows[:, -1], -1).astype(jnp.int32)
    return ys, EventLog(ts, layout.unflatten(rows[:, :-2]), index), line
