"""The hybrid system that both engines step: held rates, and the margins of its guards.

A *guard* is one entry of a site, or an event. Its *margin* is above zero while its mode holds. An
engine keeps the modes fixed through a step, finds the first root of a margin, and there hands over
to `instants.py`.

Where the rates on both sides of a switch point at it, the path slides along it (Filippov, 1960).
Each such surface takes a *slot*, and the rates are the blend of both sides that keeps to every one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Float

from ude.core import mass
from ude.core.jaxprs import all_equations, live_equations
from ude.core.problem import Field, Plan, Trigger
from ude.switching import holding, kinds
from ude.switching.kinds import Kind
from ude.switching.sites import MANY, Choose, Policy

_FAR = 1e30  # the margin of a test against infinity or NaN
_SLOTS = (2, 8, 32)


class Point(NamedTuple):
    """Where a model is evaluated. The time counts from the start, and is negative backwards."""

    time: Float[Array, ""]
    y: Float[Array, " d"]
    row: Float[Array, " m"]
    params: tuple[Array, ...]


class Modes(NamedTuple):
    """What is held through a step. Without slots, all but `mode` are empty."""

    mode: Float[Array, " g"]
    """For an event, the side of zero that its condition is on."""
    other: Float[Array, " g"]
    """The mode across the surface, for a guard that slides."""
    slot: Float[Array, " g"]
    """Which surface the guard belongs to, from 1, or 0."""
    leader: Float[Array, " k"]
    """The guard whose margin stands for each slot's surface, or -1."""


class SwitchSite(NamedTuple):
    kind: Kind
    shape: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def _hybrid(field: Field, events: tuple[Trigger, ...], policy: Policy, slots: int) -> "Hybrid":
    return Hybrid(field, events, policy, slots)


def hybrid_of(plan: Plan, slots: int = 0) -> "Hybrid":
    # A fixed step asks for no accuracy, and a kink spoils only the order.
    policy = Policy(kinks=not plan.fixed, layers=plan.differentiated and not plan.fixed)
    policy = policy._replace(searches=plan.differentiated, has_breaks=plan.has_breaks)
    return _hybrid(plan.field, plan.events, policy, slots)


class Hybrid:
    def __init__(
        self, field: Field, events: tuple[Trigger, ...], policy: Policy, slots: int
    ) -> None:
        self.field, self.events, self.slots, self.dtype = field, events, slots, field.dtype
        self._asked = policy
        self.plain = _hybrid(field, events, policy, 0) if slots else self
        """The same system, with no room for sliding."""
        self.sites = self._find_sites(policy._replace(edges=False))
        self._policy = policy._replace(all_edges=bool(self.sites))
        self.sites = self._find_sites(self._policy)
        sizes = [math.prod(site.shape) for site in self.sites]
        self.switches, self.count = sum(sizes), sum(sizes) + len(events)
        self.index: Any = np.arange(self.count, dtype=self.dtype)
        self.is_event: Any = self.index >= self.switches
        flags = np.array([site.kind.jumps for site in self.sites] + [False], bool)
        self.is_jump = np.repeat(flags, [*sizes, len(events)])
        self.moves = bool(self.is_jump.any() or events)
        """Whether the time of an instant matters to the derivatives."""
        self.layered = not self.moves and min(sizes, default=0) >= MANY
        """Whether all are a layer's kinks, whose places are needed only to the tolerance."""
        self.guides = any(site.kind is kinds.GUIDE for site in self.sites)

    @property
    def rooms(self) -> list[int]:
        """The numbers of slots to try, from none up to the most that a path may need."""
        most = 0 if self.field.mass else int(self.is_jump.sum())
        return sorted({0, *(min(n, most) for n in _SLOTS)})

    @property
    def forward(self) -> "Hybrid":
        """The same system, for forward derivatives."""
        eqns = (eqn for field in self._fields for eqn in all_equations(field.jaxpr))
        if not any(eqn.primitive.name == holding.REVERSE_ONLY for eqn in eqns):
            return self
        return _hybrid(self.field, self.events, self._asked._replace(forward=True), self.slots)

    @property
    def rules(self) -> list[str]:
        return [field.rules for field in self._fields]

    def _find_sites(self, policy: Policy) -> list[SwitchSite]:
        found: list[SwitchSite] = []

        def choose(kind: Kind, x: Array) -> Array:
            mode = kind.natural(x)
            found.append(SwitchSite(kind, mode.shape))
            return mode

        if any(holding.may_have_sites(field.jaxpr) for field in self._watched):
            jax.eval_shape(lambda at: self._walk(at, choose, policy), self.point_spec)
        return found

    @property
    def _watched(self) -> list[Field]:
        return [self.field, *(event.condition for event in self.events)]

    @property
    def _fields(self) -> list[Field]:
        resets = [event.reset for event in self.events if event.reset]
        return sorted([*self._watched, *resets], key=lambda field: field.first)

    @property
    def point_spec(self) -> Point:
        params = [x for field in self._fields for x in field.inputs[3:]]
        return Point(*self.field.inputs[:3], tuple(params))  # pyright: ignore[reportArgumentType, reportCallIssue]

    def modes_spec(self) -> Modes:
        sliding = self.count if self.slots else 0
        sizes = (self.count, sliding, sliding, self.slots)
        return Modes(*(jax.ShapeDtypeStruct((n,), self.dtype) for n in sizes))  # pyright: ignore[reportArgumentType]

    def _walk(self, at: Point, choose: Choose, policy: Policy) -> tuple[Array, list[Array]]:
        """The rates, and the conditions of the events."""

        def run(field: Field, row: Array, policy: Policy) -> Array:
            inputs = field.arguments(at.time, at.y, row, at.params)
            return holding.evaluate(field.jaxpr, inputs, choose, policy)[0]

        rates, row = run(self.field, at.row, policy), at.row
        if policy.has_breaks:  # Two cells keep the time off them, so t > 0 would hold at the start.
            row = jnp.where(at.time == 0, without_limits(row), row)
        jumps_only = policy._replace(kinks=False, edges=False, all_edges=False)
        return rates, [run(event.condition, row, jumps_only) for event in self.events]

    def settle(self, at: Point, decide: Callable[[Kind, Array, Callable], Array]) -> Array:
        """The switches' new modes. Each is decided in turn, given the new ones before it.

        `decide` gets a site's kind, its argument, and a function that picks the site's part out of
        an array over all guards.
        """
        chosen: list[Array] = []

        def choose(kind: Kind, x: Array) -> Array:
            start, shape = sum(part.size for part in chosen), self.sites[len(chosen)].shape
            mode = decide(kind, x, lambda a: a[start : start + math.prod(shape)].reshape(shape))
            chosen.append(mode.astype(self.dtype))
            return mode.astype(x.dtype)

        self._walk(at, choose, self._policy)
        return _joined(chosen, self.dtype)

    def _trace_held(self, policy: Policy, at: Point, mode: Array) -> tuple[Array, Array]:
        margins: list[Array] = []

        def choose(kind: Kind, x: Array) -> Array:
            start, shape = sum(part.size for part in margins), self.sites[len(margins)].shape
            own = mode[start : start + math.prod(shape)].reshape(shape).astype(x.dtype)
            margin = kind.margin(x, own).astype(self.dtype)
            if math.prod(shape) < MANY or kind.jumps:
                far = jnp.where(margin < 0, -_FAR, _FAR).astype(self.dtype)
                margin = jnp.where(jnp.abs(margin) < _FAR, margin, far)
            margins.append(margin)
            return own

        rates, conditions = self._walk(at, choose, policy)
        # An event fires on reaching zero, so zero itself lies outside.
        sides, tiny = mode[self.switches :], jnp.finfo(self.dtype).tiny
        margins += [sides[i] * value - tiny for i, value in enumerate(conditions)]
        return rates, _joined(margins, self.dtype)

    @functools.cached_property
    def held_jaxpr(self) -> core.ClosedJaxpr:
        function = functools.partial(self._trace_held, self._policy)
        return jax.make_jaxpr(function)(self.point_spec, self.modes_spec().mode)

    @functools.cached_property
    def _held(self) -> Callable:
        """Under `jit`, so that JAX transforms the model once, however often an engine calls it."""
        return jax.jit(core.jaxpr_as_fun(self.held_jaxpr))

    @functools.cached_property
    def _surfaces(self) -> Callable:
        policy, specs = (
            self._policy._replace(forward=True, blind=True),
            (self.point_spec, self.modes_spec().mode),
        )
        closed = jax.make_jaxpr(lambda *x: self._trace_held(policy, *x)[1])(*specs)
        live = live_equations(closed.jaxpr.eqns, closed.jaxpr.outvars)
        margins = core.ClosedJaxpr(closed.jaxpr.replace(eqns=live), closed.consts)
        return jax.jit(core.jaxpr_as_fun(margins))

    def surfaces(self, at: Point, mode: Array) -> Array:
        """The margins in one mode. They have forward derivatives, even if the rates have none."""
        return self._surfaces(*at[:3], *at.params, mode)[0]

    def held(self, at: Point, mode: Array) -> tuple[Array, Array]:
        """The rates and the margins in one mode, with no sliding."""
        if not self.count and not holding.may_have_sites(self.field.jaxpr):
            return self.field(*at), jnp.zeros(0, self.dtype)
        rates, margins = self._held(*at[:3], *at.params, mode)
        return rates, margins

    def flow(self, at: Point, modes: Modes, *, lazy: bool = False) -> tuple[Array, Array]:
        """The rates, and for each slot the share of its other side in them.

        With `lazy`, the blend is worked out only if some trajectory of the batch slides.
        """
        rates = self.held(at, modes.mode)[0]
        idle = rates, jnp.zeros(self.slots, self.dtype)
        if not self.slots:
            return idle
        if lazy:
            slides = eqxi.unvmap_any((modes.leader >= 0).any())
            return jax.lax.cond(slides, lambda: self._blend(at, modes, rates), lambda: idle)
        return self._blend(at, modes, rates)

    def velocity(self, at: Point, modes: Modes, rates: Array) -> Array:
        """The state's own, given the model's rates there."""
        if not self.field.mass:
            return rates

        def held(time: Array, y: Array) -> Array:
            return self.forward.held(at._replace(time=time, y=y), modes.mode)[0]

        return mass.velocity(mass.mass_of(self.field.mass), held, at.time, at.y, rates)

    def consistent(self, at: Point, mode: Array | None) -> Array:
        """The state that meets the constraints, in a mode or else in whichever that state has."""
        if not self.field.mass:
            return at.y

        def rates(y: Array, fixed: tuple) -> Array:
            at, mode = fixed[0]._replace(y=y), fixed[1]
            return self.field(*at) if mode is None else self.forward.held(at, mode)[0]

        return mass.consistent(self.field.mass, rates, at.y, (at, mode))

    def _blend(self, at: Point, modes: Modes, rates: Array) -> tuple[Array, Array]:
        def margins(time: Array, y: Array) -> Array:
            return self.surfaces(at._replace(time=time, y=y), modes.mode)

        def across(slot: Array) -> Array:
            mode = jnp.where(modes.slot == slot, modes.other, modes.mode)
            return self.held(at, mode)[0] - rates

        slope = jax.linearize(margins, at.time, at.y)[1]

        def of_leaders(time: Array, change: Array) -> Array:
            along = slope(time, change)
            return jnp.stack([self.pick(along, leader) for leader in modes.leader])

        one, used = jnp.ones_like(at.time), modes.leader >= 0
        changes = jax.lax.map(across, np.arange(1, self.slots + 1, dtype=self.dtype))
        changes = jnp.where(used[:, None], changes, 0)
        effects = jax.lax.map(lambda change: of_leaders(0 * one, change), changes)
        shares = _solve(effects.T, -of_leaders(one, rates))
        return rates + jnp.sum(shares[:, None] * changes, axis=0), shares

    def margins(self, at: Point, modes: Modes, *, lazy: bool = False) -> Array:
        """What an engine watches."""
        margins = self.surfaces(at, modes.mode)
        return self.with_shares(margins, modes, self.flow(at, modes, lazy=lazy)[1])

    def with_shares(self, margins: Array, modes: Modes, shares: Array) -> Array:
        """A slide ends when its share leaves [0, 1]. Its leader watches that, and the rest rest."""
        if self.slots:
            margins = jnp.where(modes.slot > 0, 1, margins)
        for leader, share in zip(modes.leader, shares, strict=True):
            margins = jnp.where(self.index == leader, share * (1 - share), margins)
        return margins

    def pick(self, values: Any, guard: Array) -> Array:
        """One guard's entry, or 0 for the guard -1."""
        return jnp.sum(jnp.where(self.index == guard, values, 0))


def without_limits(row: Array) -> Array:
    """The row of a solve with breaks, in which the time is not kept between two of them."""
    return jnp.concatenate([np.array([-np.inf, np.inf], row.dtype), row[2:]])


def _joined(parts: Sequence[Array], dtype: np.dtype) -> Array:
    return jnp.concatenate([jnp.ravel(x) for x in parts]) if parts else jnp.zeros(0, dtype)


def _solve(matrix: Float[Array, "k k"], right: Float[Array, " k"]) -> Float[Array, " k"]:
    """Gauss-Jordan elimination, with no pivoting: each slot's own side acts most on its surface.

    A side that has no effect gets the share 0 if none is needed, and otherwise one outside [0, 1].
    """
    units = jnp.asarray(np.eye(len(right), len(right) + 1, dtype=bool))

    def eliminate(table: Array, unit: Array) -> tuple[Array, None]:
        here = unit[:-1, None]
        row, column = jnp.where(here, table, 0).sum(0), jnp.where(unit, table, 0).sum(1)
        pivot = jnp.where(unit, row, 0).sum()
        spare = jnp.append(unit[:-1], 2 * jnp.sign(row[-1])).astype(row.dtype)
        row = jnp.where(pivot == 0, spare, row / jnp.where(pivot == 0, 1, pivot))
        return jnp.where(here, row, table - column[:, None] * row), None

    return jax.lax.scan(eliminate, jnp.column_stack([matrix, right]), units)[0][:, -1]
