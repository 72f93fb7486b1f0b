"""What takes no time: a mode changes, a slide begins or ends, an event fires, a stop is crossed.

`act` does one such thing, with no derivatives, and says whether another is pending. Steps are
differentiated with their times held fixed, but the time of an instant moves with the parameters.
So `carry` takes a derivative along the old rates to the moved time, through the reset, and back
along the new rates. That is the saltation matrix (Aizerman and Gantmakher, 1958).
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ude.core.control import DUE, RESTED, STILL, scattered
from ude.switching import kinds
from ude.switching.hybrid import Hybrid, Modes, Point
from ude.switching.kinds import Kind

GOES_ON, PENDING, HALTS, NEEDS_SLOT, UNDEFINED = range(5)
"""How an act ends."""

_ROUNDINGS = 16
_PARALLEL = 1e-3


class Watch(NamedTuple):
    """Where each guard stands. An engine updates this along a step, and `act` at an instant."""

    slack: Float[Array, " g"]
    """How far rounding may have put it on the wrong side, until it has left zero. At the start of
    a solve this is minus infinity."""
    due: Float[Array, " g"]
    """`DUE` if it has reached its root along the path, and is still to be acted on."""
    idle: Float[Array, " g"]
    """`STILL` or `RESTED` if it stays at zero."""


class InstantSetting(NamedTuple):
    """What an engine tells `act`."""

    way: Float[Array, ""]
    """1, or -1 in a backward solve."""
    clock: Float[Array, ""]
    """The size of the time, for its rounding. It is never zero."""
    crosses: Float[Array, ""]
    """1 to cross a stop, with this jump and this row. Otherwise 0, a jump of 0 and the old row."""
    jump: Float[Array, " d"]
    row: Float[Array, " m"]


class Facts(NamedTuple):
    """What `carry` needs of an act."""

    before: Float[Array, " d"]
    after: Float[Array, " d"]
    """The rates."""
    guard: Float[Array, ""]
    """The one whose root set the time, or -1 if the last act or a stop did."""
    rate: Float[Array, ""]
    """Of its margin."""
    fired: Float[Array, ""]
    """The event, or -1."""


class Act(NamedTuple):
    y: Float[Array, " d"]
    outcome: Float[Array, ""]
    facts: Facts
    modes: Modes
    watch: Watch


class _Reading(NamedTuple):
    rates: Array
    shares: Array
    margins: Array
    """Of the surfaces themselves, also while a path slides on them."""
    speeds: Array
    """Of the margins, in the direction of the solve."""
    tilts: Array
    """Their change in an arbitrary direction, of the size of the state."""
    rounding: Array


def _read(
    hybrid: Hybrid,
    at: Point,
    modes: Modes,
    given: InstantSetting,
    varied: Sequence[bool],
    lazy: bool,
) -> _Reading:
    rates, shares = hybrid.flow(at, modes, lazy=lazy)
    rates = hybrid.velocity(at, modes, rates)
    rates = jnp.where(jnp.isfinite(rates), rates, 0)
    chosen = [i for i, x in enumerate(at.params) if varied[i : i + 1] == (True,) and x.size < 16]

    def margins(time: Array, y: Array, params: list[Array]) -> Array:
        new = dict(zip(chosen, params, strict=True))
        point = Point(time, y, at.row, tuple(new.get(i, x) for i, x in enumerate(at.params)))
        return hybrid.surfaces(point, modes.mode)

    params = [at.params[i] for i in chosen]
    values, slope = jax.linearize(margins, at.time, at.y, params)
    speeds = slope(given.way, given.way * rates, [jnp.zeros_like(x) for x in params])
    reach = scattered(at.y.shape, at.y.dtype) * (jnp.abs(at.y) + jnp.abs(rates) * given.clock)
    nudges = [scattered(x.shape, x.dtype, 97 * i + 53) * x for i, x in enumerate(params)]
    tilts = slope(jnp.zeros_like(at.time), reach, nudges)
    speeds, tilts = (jnp.where(jnp.isfinite(x), x, 0) for x in (speeds, tilts))
    info = jnp.finfo(hybrid.dtype)
    rounding = _ROUNDINGS * info.eps * (jnp.abs(tilts) + jnp.abs(speeds) * given.clock)
    return _Reading(rates, shares, values, speeds, tilts, rounding + 4 * info.tiny)


def _first(hybrid: Hybrid, marked: Array) -> Array:
    """The index of the first guard that is marked, or -1."""
    first = jnp.min(jnp.where(marked, hybrid.index, hybrid.count))
    return jnp.where(first < hybrid.count, first, -1)


def _is_same(new: Array, old: Array) -> Array:
    """Whether a margin at its root is as it was. Two evaluations may round differently."""
    return jnp.abs(new - old) <= 0.25 * jnp.abs(old)


def _settle(
    hybrid: Hybrid, at: Point, mode: Array, old: Array, slack: Array, chosen: Array
) -> Array:
    """The `chosen` switches cross. Any other changes if it lies beyond its slack."""

    def decide(kind: Kind, x: Array, part: Callable[[Array], Array]) -> Array:
        held = part(mode).astype(x.dtype)
        margin = kind.margin(x, held)
        same, crosses = _is_same(margin, part(old)), part(chosen)
        beyond = ~(margin >= jnp.where(crosses, 0, -part(slack))) | ((margin == 0) & ~same)
        if kind is kinds.DOMAIN:  # One that arrives along the path stays on the edge.
            beyond &= ~(crosses & same)
        new = jnp.where(beyond, kind.natural(x), held)
        # A compiler may round `x` in one way for its margin, and in another for its mode.
        steps_over = jnp.where(beyond, (new == held) & (margin < 0), crosses & same)
        return jnp.where(steps_over, kind.across(x, held), new)

    return jnp.concatenate([hybrid.settle(at, decide), mode[hybrid.switches :]])


def act(
    hybrid: Hybrid,
    at: Point,
    modes: Modes,
    watch: Watch,
    given: InstantSetting,
    varied: tuple[bool, ...] = (),
    *,
    lazy: bool = False,
) -> Act:
    """Cross the stop; or else fire the first event that is due; or else change a mode.

    `varied` marks the parameters that are being differentiated. Two switches that they move apart
    are taken one by one, so that each gets its own derivative.
    """
    if not hybrid.moves:
        return _bend(hybrid, at, modes, watch, given)
    read = functools.partial(_read, hybrid, given=given, varied=varied, lazy=lazy)
    old, pick, index = read(at, modes), hybrid.pick, hybrid.index
    free, opening = given.crosses == 0, watch.slack == -jnp.inf
    due, sliding = watch.due == DUE, modes.slot > 0 if hybrid.slots else index < 0
    seen = hybrid.with_shares(old.margins, modes, old.shares)
    crossed = free & ~opening & (due | (seen + watch.slack < 0))

    event = _first(hybrid, crossed & hybrid.is_event & (at.time != 0))
    leader = _first(hybrid, crossed & due & hybrid.is_jump & ~sliding & (event < 0))
    near = jnp.abs(old.margins) <= old.rounding + 2 * watch.slack
    at_root = due & (jnp.abs(old.margins) <= _spread(hybrid) * old.rounding + 2 * watch.slack)
    twins = _twins(hybrid, old, leader) & (near | due) & ~hybrid.is_event & ~sliding
    bends = due & ~hybrid.is_jump & ~hybrid.is_event
    chosen = (index == leader) | (twins & (old.speeds < 0)) | (bends & free & (event < 0))

    fires, halts, y = _fire(hybrid, at, modes, watch, event)
    later = at._replace(y=y + given.jump, row=given.row)
    # A switch at its root waits for its own turn, and so for its own derivative.
    waiting = jnp.where(near | due, 2 * jnp.abs(old.margins) + old.rounding, 0)
    slack = jnp.where(opening, -jnp.inf, jnp.maximum(watch.slack, waiting))
    new, ended = _end_slides(hybrid, modes, old.shares, crossed & (event < 0))
    slack = jnp.where(sliding, jnp.inf, slack)
    new = new._replace(mode=_settle(hybrid, later, new.mode, old.margins, slack, chosen))
    later = later._replace(y=hybrid.consistent(later, new.mode))
    now = read(later, new)

    turned = (new.mode != modes.mode) & ~hybrid.is_event
    pushed = (index == leader) & turned & (old.speeds < 0) & (now.speeds < 0)
    slides, full = pushed.any(), jnp.asarray(True)
    if hybrid.slots:
        shifted = jnp.abs(now.margins - old.margins) > old.rounding + now.rounding
        # A jump of the state, or of the surface, ends a slide too.
        new, left = _release(hybrid, new, shifted & ~turned)
        new, full = _begin_slide(new, modes.mode, turned | twins, leader, slides)
        now, ended = read(later, new), ended & ~left
        sliding = new.slot > 0

    at_zero = jnp.abs(now.margins) <= now.rounding + jnp.where(at_root, 2 * jnp.abs(old.margins), 0)
    same = _is_same(now.margins, old.margins)
    # A break keeps the time just short of its switch, so crossing it is what reaches that root.
    arrives = ~free & near & at_zero & (now.margins < 0) & (now.speeds < 0) & (watch.idle == 0)
    due = ((due & same & ~chosen) | arrives) & ~turned & ~ended & (index != event) & ~opening
    renewed = turned | ended | opening
    slack = jnp.where(at_zero | ended, jnp.abs(now.margins) + now.rounding, 0)
    slack = jnp.where(
        renewed | (arrives & ~hybrid.is_event), slack, jnp.where(same, watch.slack, 0)
    )
    watch_now = Watch(slack, due.astype(hybrid.dtype), jnp.where(hybrid.is_event, watch.idle, 0))
    margins = now.margins
    if hybrid.events:
        story = (index == event, fires, at_root, at_zero, opening | (at.time == 0))
        flips, watch_now = _rearm(hybrid, watch_now, watch.slack, old, now, *story)
        new = new._replace(mode=jnp.where(flips, -new.mode, new.mode))
        margins = jnp.where(flips, jnp.abs(margins), margins)

    seen = hybrid.with_shares(margins, new, now.shares)
    pending = ((watch_now.due == DUE) | (seen + watch_now.slack < 0)).any()
    undefined = jnp.isnan(seen).any() | ~jnp.isfinite(later.y).all()
    outcome = jnp.where(halts, HALTS, jnp.where(pending, PENDING, GOES_ON))
    outcome = jnp.where(undefined, UNDEFINED, jnp.where(slides & full, NEEDS_SLOT, outcome))

    root = jnp.where(fires & (pick(at_root, event) > 0), event, leader)
    rate = given.way * pick(old.speeds, root)
    after = jnp.where(halts, 0, now.rates)
    facts = Facts(
        old.rates, after, jnp.where(rate != 0, root, -1), rate, jnp.where(fires, event, -1)
    )
    return Act(later.y, outcome.astype(hybrid.dtype), facts, new, watch_now)


def _bend(hybrid: Hybrid, at: Point, modes: Modes, watch: Watch, given: InstantSetting) -> Act:
    """With kinks alone, the rates go on as they were, and each mode is simply read again."""
    later = at._replace(y=at.y + given.jump, row=given.row)
    later = later._replace(y=hybrid.consistent(later, None))
    mode = hybrid.settle(later, lambda kind, x, _: kind.natural(x))
    none, zero = jnp.full((), -1, hybrid.dtype), jnp.zeros_like(mode)
    facts = Facts(jnp.zeros_like(at.y), jnp.zeros_like(at.y), none, 0 * none, none)
    return Act(later.y, 0 * none + GOES_ON, facts, modes._replace(mode=mode), Watch(*[zero] * 3))


def _spread(hybrid: Hybrid) -> float:
    """In roundings, how far from zero a margin may be found if it is continuous."""
    return float(jnp.finfo(hybrid.dtype).eps) ** -0.5


def _twins(hybrid: Hybrid, at: _Reading, leader: Array) -> Array:
    """The guards whose surface runs as the leader's does, as `y > 1` and `y <= 1` do.

    Switches in time all do, but they never block a path, so they can be taken one by one.
    """
    tilt, speed = hybrid.pick(at.tilts, leader), hybrid.pick(at.speeds, leader)
    ratio = tilt / jnp.where(speed == 0, jnp.inf, speed)
    return jnp.abs(at.tilts - ratio * at.speeds) < _PARALLEL * jnp.abs(ratio * at.speeds)


def _reset(hybrid: Hybrid, at: Point, fired: Array) -> Array:
    """A `switch` keeps the NaN of a reset that is not chosen out of the derivatives.

    Without the checkpoint, a reset's constant indices would pass through it as run-time values.
    """
    if not any(event.reset for event in hybrid.events):
        return at.y
    resets = [None, *(event.reset for event in hybrid.events)]
    branches = [jax.checkpoint(lambda at, f=f: f(*at)) if f else (lambda at: at.y) for f in resets]
    which = jnp.where(fired < 0, 0, fired - hybrid.switches + 1).astype(jnp.int32)
    return jax.lax.switch(which, branches, at)


def _fire(
    hybrid: Hybrid, at: Point, modes: Modes, watch: Watch, event: Array
) -> tuple[Array, Array, Array]:
    """Whether the event fires, whether it ends the solve, and the state after it."""

    def of_events(name: str) -> np.ndarray:
        values = [getattr(each, name) for each in hybrid.events]
        return np.array([0] * hybrid.switches + values, hybrid.dtype)

    # One that has come to rest at zero does not fire as it leaves.
    leaves = (watch.idle == RESTED) | ((watch.idle == STILL) & (watch.due != DUE))
    fires = hybrid.pick((of_events("direction") * modes.mode <= 0) & ~leaves, event) > 0
    halts = fires & (hybrid.pick(of_events("stop"), event) > 0)
    return fires, halts, _reset(hybrid, at, jnp.where(fires, event, -1))


def _rearm(
    hybrid: Hybrid,
    watch: Watch,
    old_slack: Array,
    old: _Reading,
    new: _Reading,
    acted: Array,
    fired: Array,
    at_root: Array,
    at_zero: Array,
    opening: Array,
) -> tuple[Array, Watch]:
    """Which events change sides. One that is still at zero is on the side to which it moves.

    So a ball that has bounced is above the floor, though rounding has left it just below.
    """
    moving_again = (watch.idle > 0) & ((new.speeds != 0) | ~at_zero)
    renewed = hybrid.is_event & (acted | opening | moving_again)
    passes = ~fired | ((old.speeds < 0) & (new.speeds < 0))
    landed = acted & at_root
    flips = jnp.where(at_zero, jnp.where(landed, passes, new.speeds < 0), new.margins < 0)
    idle = jnp.where(at_zero & (new.speeds == 0), jnp.where(landed, STILL, RESTED), 0)
    slack = jnp.where(at_zero, jnp.abs(new.margins) + new.rounding, 0)
    kept = jnp.where(hybrid.is_event & at_zero, jnp.maximum(old_slack, 0), watch.slack)
    return renewed & flips, Watch(
        jnp.where(renewed, slack, kept),
        jnp.where(renewed, 0, watch.due),
        jnp.where(renewed, idle, watch.idle).astype(hybrid.dtype),
    )


def _release(hybrid: Hybrid, modes: Modes, marked: Array) -> tuple[Modes, Array]:
    """Frees the slots whose leaders are marked. Also gives the guards that they held."""
    freed, leaders = hybrid.index < 0, []
    for slot, leader in enumerate(modes.leader, 1):
        ends = hybrid.pick(marked, leader) > 0
        freed |= ends & (modes.slot == slot)
        leaders.append(jnp.where(ends, -1, leader))
    return modes._replace(slot=jnp.where(freed, 0, modes.slot), leader=jnp.stack(leaders)), freed


def _end_slides(hybrid: Hybrid, modes: Modes, shares: Array, crossed: Array) -> tuple[Modes, Array]:
    """The first slide whose share has left [0, 1] ends, on the side that has all of it."""
    if not hybrid.slots:
        return modes, hybrid.index < 0
    first = _first(hybrid, crossed & (modes.slot > 0))
    share = jnp.sum(jnp.where(modes.leader == first, shares, 0))
    new, freed = _release(hybrid, modes, hybrid.index == first)
    return new._replace(mode=jnp.where(freed & (share > 0.5), modes.other, modes.mode)), freed


def _begin_slide(
    modes: Modes, other: Array, members: Array, leader: Array, wanted: Array
) -> tuple[Modes, Array]:
    """Gives the surface the first free slot. Also says whether there is none."""
    numbers = np.arange(1, len(modes.leader) + 1, dtype=modes.mode.dtype)
    slot = jnp.min(jnp.where(modes.leader < 0, numbers, jnp.inf))
    joins = wanted & members & (slot < jnp.inf)
    return Modes(
        modes.mode,
        jnp.where(joins, other, modes.other),
        jnp.where(joins, slot, modes.slot),
        jnp.where(wanted & (numbers == slot), leader, modes.leader),
    ), slot == jnp.inf


def carry(
    hybrid: Hybrid, at: Point, delay: Array, mode: Array, facts: Facts
) -> tuple[Array, Array, Array]:
    """The state after an act, its `delay`, and the event's row of the log: state and time.

    Only the derivatives mean anything. `delay` is zero, and its derivative is that of the time of
    the last act or of the stop. `at` and `mode` are as the act found them.
    """
    margin, rooted = hybrid.pick(hybrid.surfaces(at, mode), facts.guard), facts.guard >= 0
    # By the implicit function theorem, the root moves by -d(margin) / its rate.
    root = (jax.lax.stop_gradient(margin) - margin) / jnp.where(rooted, facts.rate, 1)
    delay = jnp.where(rooted, root, delay)
    moved = at._replace(time=at.time + delay, y=at.y + facts.before * delay)
    # Rates that do not change must cancel exactly, since a path that runs dry has a vast delay.
    y = at.y + (facts.before - facts.after) * delay
    if hybrid.events:
        y = jnp.where(facts.fired >= 0, _reset(hybrid, moved, facts.fired) - facts.after * delay, y)
    return y, delay, jnp.append(moved.y, moved.time)
