"""Finds the times at which expressions of `t` jump, bend or peak, so that steps can land on them.

A solver that is not told would step over a short pulse, and give no derivative for a switch's time.
Each such place is a change in a `Switch`: the sign, or the whole part, of a function of time. If
that function is linear its root is a formula. Otherwise it is sampled on a grid, and on both sides
of the switches inside it, and each change is bisected. The root's derivative is the implicit one.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.models.equations import Equations, System
from ude.models.parameters import is_parameter
from ude.models.syntax import COMPARISONS

MAX_SWITCHES = 250_000
_SHARP_AT_ZERO = ("abs", "sign", "tanh", "sigmoid", "softplus", "erf", "atan", "cosh", "^")
_FIRST_GRID = 1009  # a prime, so that it does not fall in step with a round period
_PLANNED_TRAJECTORIES = 64


class Switch(NamedTuple):
    node: int
    left: int
    right: int | None
    """The function of time is `left - right`."""
    kind: Literal["test", "sign", "whole", "quarter turn"]
    linear: bool
    grid: int = _FIRST_GRID
    room: int = 1
    """The most roots that it can report."""


def find_switches(system: System) -> list[Switch]:
    graph = system.graph
    timed, moving = graph.depends("time"), graph.depends("state", "input", "network")
    linear: list[bool] = []
    for (op, args, _), has_time in zip(graph.nodes, timed, strict=True):
        count = sum(timed[a] for a in args)
        simple = op in ("time", "+", "-", "neg") or (op == "*" and count == 1)
        simple = simple or (op == "/" and not timed[args[1]])
        linear.append(not has_time or (simple and all(linear[a] for a in args)))

    found: dict[tuple, Switch] = {}
    inside: set[int] = set()
    for index in reversed(graph.needed(system.dynamics)):
        op, args, _ = graph.nodes[index]
        sides: Any
        if op in COMPARISONS or op in ("min", "max"):
            kind, sides = "test" if op in COMPARISONS else "sign", args
        elif op in _SHARP_AT_ZERO or (op == "*" and args[0] == args[1]):
            kind, sides = "sign", args[:1]
        elif op == "floor" or (op in ("sin", "cos") and index in inside):
            kind, sides = "whole" if op == "floor" else "quarter turn", args
        else:
            kind, sides = None, args
        if index in inside:
            inside.update(args)
        if kind and any(timed[a] for a in sides) and not any(moving[a] for a in sides):
            inside.update(sides)
            straight = kind in ("test", "sign") and all(linear[a] for a in sides)
            right = sides[1] if len(sides) > 1 else None
            found[kind, sides] = Switch(index, sides[0], right, kind, straight)
    return sorted(found.values())


@dataclass(frozen=True)
class Breaks:
    """The times of a model's switches from `start` to `end`, as a function `(model, args)`."""

    switches: tuple[Switch, ...]
    start: float
    end: float

    def __call__(self, model: Equations, args: Any) -> Array:
        return jnp.concatenate([roots for roots, _ in self.locate(model, args)])

    def has_room_for(self, other: "Breaks") -> bool:
        return all(a.room >= b.room for a, b in zip(self.switches, other.switches, strict=True))

    def locate(self, model: Equations, args: Any) -> list[tuple[Array, Array]]:
        """For each switch, its roots, padded with infinity, and how many it has."""
        found: list[tuple[Array, Array]] = []
        for switch in self.switches:
            gap = functools.partial(_gap, switch, model, args)
            if switch.linear:
                offset, slope = jax.jvp(gap, (jnp.zeros(1),), (jnp.ones(1),))
                root = -offset / jnp.where(slope == 0, 1, slope)
                found.append(
                    (jnp.where((slope == 0) | jnp.isnan(root), jnp.inf, root), jnp.array(1))
                )
                continue
            below = model.system.graph.needed([switch.node])
            inner = [r for (r, _), s in zip(found, self.switches, strict=False) if s.node in below]
            root, used, count = self._search(switch, *_frozen((model, args, inner)))
            slope = _frozen(jax.jvp(gap, (root,), (jnp.ones_like(root),))[1])
            value, steep = gap(root), jnp.isfinite(slope) & (slope != 0)
            root -= jnp.where(steep, value - _frozen(value), 0) / jnp.where(steep, slope, 1)
            found.append((jnp.where(used, root, jnp.inf), count))
        return found

    def _search(
        self, switch: Switch, model: Equations, args: Any, inner: list[Array]
    ) -> tuple[Array, Array, Array]:
        level = functools.partial(_level, switch, model, args)
        grid = jnp.linspace(self.start, self.end, switch.grid + 1)
        near = 8 * jnp.finfo(grid.dtype).eps * max(abs(self.start), abs(self.end))
        known = jnp.sort(jnp.concatenate([jnp.array([-jnp.inf, jnp.inf]), *inner]))
        if inner:
            beside = jnp.clip(jnp.concatenate([known - near, known + near]), self.start, self.end)
            grid = jnp.sort(jnp.concatenate([grid, beside]))
        levels = level(grid)
        # A change across an inner switch is that switch's own, and so is its derivative.
        holds_inner = known[jnp.searchsorted(known, grid[:-1] - near)] <= grid[1:] + near
        changed = (jnp.abs(jnp.diff(levels)) > 0) & ~(holds_inner & (jnp.diff(grid) <= 3 * near))
        cells = jnp.nonzero(changed, size=switch.room, fill_value=0)[0]

        def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = ends[0] + (ends[1] - ends[0]) / 2
            same = level(middle) == levels[cells]
            return jnp.where(same, middle, ends[0]), jnp.where(same, ends[1], middle)

        root = jax.lax.fori_loop(0, 80, halve, (grid[cells], grid[cells + 1]))[1]
        return root, jnp.arange(switch.room) < changed.sum(), changed.sum()


def _frozen(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def _gap(switch: Switch, model: Equations, args: Any, t: Array) -> Array:
    sides = model.at(t, None, args)([s for s in (switch.left, switch.right) if s is not None])
    return sides[0] - sides[1] if len(sides) > 1 else sides[0]


def _level(switch: Switch, model: Equations, args: Any, t: Array) -> Array:
    if switch.kind == "test":
        return model.at(t, None, args)([switch.node])[0]
    gap = _gap(switch, model, args, t)
    if switch.kind == "sign":
        return (gap > 0).astype(gap.dtype)
    return jnp.floor(gap if switch.kind == "whole" else gap / (math.pi / 2))


def plan_breaks(
    model: Equations, args: dict[str, np.ndarray], start: float, end: float
) -> Breaks | None:
    """Size each switch's grid and list of roots. `args` holds one value a trajectory, by name.

    A switch that depends on an estimated parameter gets room for more roots.
    """
    switches = find_switches(model.system)
    # The trajectories with the extreme values of each name are the likeliest to have most roots.
    rows = [
        np.argsort(v)[np.linspace(0, len(v) - 1, _PLANNED_TRAJECTORIES, dtype=int)]
        for v in args.values()
    ]
    sample = {name: v[np.unique(rows)] for name, v in args.items()}
    plan = Breaks((), float(min(start, end)), float(max(start, end)))
    for switch in switches:
        if not switch.linear:
            switch = _size(plan, switch, model, sample)
            names = model.uses("parameter", [switch.node])
            if any(is_parameter(model.parameters[name]) for name in names):
                switch = switch._replace(grid=2 * switch.grid + 1, room=4 * switch.room + 16)
            elif len(rows) and len(next(iter(args.values()))) > _PLANNED_TRAJECTORIES:
                switch = switch._replace(room=2 * switch.room + 2)
        plan = dataclasses.replace(plan, switches=(*plan.switches, switch))
    return plan if switches else None


def _size(plan: Breaks, switch: Switch, model: Equations, sample: dict[str, np.ndarray]) -> Switch:
    while True:
        trial = dataclasses.replace(plan, switches=(*plan.switches, switch))
        count = int(_most_roots(trial, model, sample))
        if 5 * count <= switch.grid:
            return switch._replace(room=max(count, 1))
        if count > MAX_SWITCHES:
            expression, start, end = model.system.graph.origins[switch.node]
            cause = f"switches over {MAX_SWITCHES:,} times from t = {plan.start:g} to {plan.end:g}."
            raise expression.error(cause, start, end, "Solve a shorter span, or use its average.")
        switch = switch._replace(grid=7 * count + 11)


@eqx.filter_jit
def _most_roots(plan: Breaks, model: Equations, sample: dict[str, Any]) -> Array:
    def count(args: dict[str, Array]) -> Array:
        return plan.locate(model, args)[-1][1]

    return jax.vmap(count)(sample).max() if sample else count({})
