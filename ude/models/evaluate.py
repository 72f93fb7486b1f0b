"""Computes a graph's nodes in JAX.

A solver leaves a state a little on the wrong side of zero, by about its tolerance. So each state
has a `slack`, and an argument that is outside a function's domain by no more than the states' slack
can explain counts as on the edge. So does one that the rounding of the time explains. Further out
the value is NaN, and the trajectory fails.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.core import marks
from ude.core.delays import delay
from ude.models import arithmetic
from ude.models.graph import LEAVES, LOGS_OF_BASES, ExpressionGraph
from ude.models.operations import DOMAINS, OPERATIONS
from ude.models.syntax import COMPARISONS

_NARROW = 1e3  # in slacks: the width of a bend that error control can miss
_OVERFLOWING = ("expm1", "sinh", "cosh")
# The derivatives of these are finite whatever the arguments.
_ALWAYS_SAFE: dict[str, Any] = {
    **{op: OPERATIONS[op].jax for op in ("+", "-", "neg", "abs", "min", "max", "sign", "floor")},
    **{"/": arithmetic.divide, "sqrt": arithmetic.sqrt, "log": arithmetic.log},
    **{"exp": arithmetic.exp, "^": arithmetic.power},
}


class Evaluation:
    """The nodes' values at one point. `leaves[kind][name]` gives a leaf, or a network."""

    def __init__(
        self,
        graph: ExpressionGraph,
        t: Any,
        leaves: Mapping[str, Mapping[str, Any]],
        slack: Mapping[str, float],
        dtype: Any,
    ) -> None:
        self.graph, self.t, self.leaves, self.slack, self.dtype = graph, t, leaves, slack, dtype
        self.values: dict[int, Array] = {}
        self._constants: dict[int, float] = {}
        self._risky: set[int] = set()  # the nodes that can be infinite or NaN
        self._off: dict[int, Array] = {}  # where a product has a false comparison as a factor
        self._logs: set[int] = set()  # the nodes that can be infinite only as a logarithm is
        self._errors: dict[int, Any] = {}

    def __call__(self, outputs: Iterable[int]) -> list[Array]:
        outputs = list(outputs)
        for index in self.graph.needed(outputs):
            if index not in self.values:
                self.values[index] = self._compute(index)
        return [self.values[index] for index in outputs]

    def _compute(self, index: int) -> Array:
        op, args, value = self.graph.nodes[index]
        if op in LEAVES:
            leaf = {"number": value, "time": self.t}.get(op)
            leaf = self.leaves[op][str(value)] if leaf is None else leaf
            if isinstance(leaf, float):
                self._constants[index] = leaf
            return jnp.asarray(leaf, self.dtype)
        xs = [self.values[a] for a in args]
        risky = not self._risky.isdisjoint(args)
        if risky:
            self._risky.add(index)
        if op == "log" or (risky and self._is_logarithmic(op, args)):
            self._logs.add(index)
        if op in COMPARISONS:
            holds = OPERATIONS[op].jax(*xs)
            out = holds.astype(self.dtype)
            out = jnp.where(jnp.isnan(xs[0]) | jnp.isnan(xs[1]), jnp.nan, out) if risky else out
            self._off[index] = out == 0
            return out
        if op == "where":
            out = jnp.where(xs[0] != 0, xs[1], xs[2])
            if 0.0 in (self._constants.get(args[1]), self._constants.get(args[2])):
                self._off[index] = (xs[0] == 0) == (self._constants.get(args[2]) == 0.0)
            return jnp.where(jnp.isnan(xs[0]), jnp.nan, out) if args[0] in self._risky else out
        if op == "network":
            return self._network(self.leaves[op][str(value)], jnp.stack(xs), risky)
        if op == "delay":
            return delay(*xs)
        if op == "output":
            return xs[0][value]
        if op == "instant":  # for how long `t == x` holds in an event's test
            info = np.finfo(self.dtype)
            return jnp.abs(xs[0]) * float(info.eps) ** 0.75 + 100 * float(info.tiny)
        if op in ("*", "/", "neg"):
            return self._product(index, xs, risky)
        if op == "^" and self._constants.get(args[1], 0.5).is_integer():
            return self._whole_power(index, xs[0], int(self._constants[args[1]]), risky)
        return self._function(index, xs, risky)

    def _is_logarithmic(self, op: str, args: tuple[int, ...]) -> bool:
        scales = op in ("/", "^") and self._constants.get(args[1], 0) > 0
        keeps = scales or op in ("+", "-", "*", "neg")
        return keeps and all(a in self._logs or a not in self._risky for a in args)

    def _network(self, network: Callable[[Array], Array], x: Array, risky: bool) -> Array:
        if not risky:
            return network(x).astype(self.dtype)
        finite = jnp.isfinite(x)
        spoiled = jnp.sum(jnp.where(finite, 0, jnp.nan).astype(self.dtype))
        return network(jnp.where(finite, x, 0)).astype(self.dtype) + spoiled

    def _product(self, index: int, xs: list[Array], risky: bool) -> Array:
        op, args, _ = self.graph.nodes[index]
        if op == "neg":
            out = -xs[0]
        elif op == "*":
            out = arithmetic.multiply(*xs) if risky else xs[0] * xs[1]
            for factor, other in ((0, 1), (1, 0)):
                if args[factor] in self._logs:  # x*log(x) is 0 at x = 0
                    out = jnp.where((xs[other] == 0) & jnp.isinf(xs[factor]), 0, out)
        elif self._constants.get(args[1]):
            out = xs[0] / xs[1]
        else:
            self._risky.add(index)
            out = self._short_of_pole(index, arithmetic.divide(*xs))
        if op == "/" and self._changes_base(*args):
            out = arithmetic.whole_if_near(out)
        # (y > 1)*sqrt(y - 1) is a branch, like where().
        switches = [self._off[a] for a in (args if op == "*" else args[:1]) if a in self._off]
        if switches:
            self._off[index] = switches[0] | switches[-1]
            if index in self._risky:
                out = jnp.where(self._off[index], 0, out)
        return out

    def _changes_base(self, above: int, below: int) -> bool:
        """Whether a quotient is a logarithm to another base, which is how log10 is written."""
        top, bottom = self.graph.nodes[above], self.graph.nodes[below]
        return top.op == "log" and (bottom.op == "log" or bottom.value in LOGS_OF_BASES)

    def _short_of_pole(self, index: int, out: Array) -> Array:
        """y/(K + y) with a tiny K is flat on both sides of zero, so a step could pass unnoticed.

        So its domain ends at the pole, with the usual slack.
        """
        if (found := self.graph.saturation(index)) is None:
            return out
        y, half = (self.values[node] for node in found)
        slack = self.slack[str(self.graph.nodes[found[0]].value)]
        with jax.named_scope(marks.SMOOTH):
            past = (half > 0) & (half < _NARROW * slack) & (y <= -half)
            return jnp.where(past, jnp.where(y < -slack, jnp.nan, 0), out)

    def _whole_power(self, index: int, x: Array, n: int, risky: bool) -> Array:
        if abs(n) > 64:
            self._risky.add(index)
            return arithmetic.power(x, jnp.asarray(float(n), self.dtype))
        if risky:
            limit = float(np.finfo(self.dtype).max) ** (1 / (abs(n) + 1))
            with jax.named_scope(marks.SMOOTH):
                small = jnp.abs(x) < limit
            out = arithmetic.gated(small, lambda x: x ** abs(n), x)
        else:
            out = x ** abs(n)
        if n < 0:
            self._risky.add(index)
            out = arithmetic.divide(jnp.ones_like(out), out)
        return out

    def _function(self, index: int, xs: list[Array], risky: bool) -> Array:
        op = self.graph.nodes[index].op
        x, smooth = xs[0], None
        if op in DOMAINS or op in _OVERFLOWING or op == "exp":
            self._risky.add(index)
        if op in DOMAINS:
            xs = [self._in_domain(index, xs), *xs[1:]]
        if op in _ALWAYS_SAFE:
            return _ALWAYS_SAFE[op](*xs)
        with jax.named_scope(marks.SMOOTH):
            if op in DOMAINS:
                smooth = (xs[0] > DOMAINS[op][0]) & (xs[0] < DOMAINS[op][1])
            elif op in _OVERFLOWING:
                smooth = jnp.abs(x) < math.log(np.finfo(self.dtype).max)
            elif op == "atan2":
                smooth = jnp.isfinite(x) & jnp.isfinite(xs[1]) & ((x != 0) | (xs[1] != 0))
            elif risky:
                smooth = jnp.isfinite(x)
        return (
            OPERATIONS[op].jax(*xs)
            if smooth is None
            else arithmetic.gated(smooth, OPERATIONS[op].jax, *xs)
        )

    def _in_domain(self, index: int, xs: list[Array]) -> Array:
        """The first argument, moved to the edge of the domain if it lies just outside.

        A solve may hold the test for that through a step. Past the edge, the inside then goes on as
        its mirror image.
        """
        op, args, _ = self.graph.nodes[index]
        (low, high), x = DOMAINS[op], xs[0]
        steep = op == "sqrt" or (op == "^" and 0 < self._constants.get(args[1], 0.5) < 1)
        with jax.named_scope(marks.STEEP_EDGE if steep else marks.EDGE):
            outside = [x < low, *([x > high] if high < math.inf else [])]
        with jax.named_scope(marks.SMOOTH):
            margin = self._error(args[0]) + 4 * np.finfo(self.dtype).eps * (low != 0)
            result = x
            for is_outside, edge, way in zip(outside, (low, high), (1, -1), strict=False):
                depth = way * (x - edge)
                near = jnp.where(depth >= -margin, edge, x)
                result = jnp.where(is_outside, near, jnp.where(depth < 0, 2 * edge - x, result))
            if op == "^" and args[1] not in self._constants:
                result = jnp.where(xs[1] == jnp.floor(xs[1]), x, result)
            if op in ("sqrt", "^") and self._is_of_time_alone(args[0]):
                # sqrt(t - T) at a break: one stage's vast slope would count for a whole step.
                sheer = (x < low + margin) & (xs[1] < 1 if op == "^" else True)
                result = jnp.where(sheer, jax.lax.stop_gradient(result), result)
        return result

    def _is_of_time_alone(self, index: int) -> bool:
        return bool(self.graph.uses([index], "time")) and not self.graph.uses([index], "state")

    def _error(self, target: int) -> Any:
        """How far the states' slack can move a node."""
        for index in self.graph.needed([target]):
            if index not in self._errors:
                self._errors[index] = self._propagate(index)
        return 0.0 if self._errors[target] is None else self._errors[target]

    def _propagate(self, index: int) -> Any:
        op, args, value = self.graph.nodes[index]
        if op == "state":
            return self.slack[str(value)]
        if op == "time":
            return (
                64 * np.finfo(self.dtype).eps * jnp.abs(jax.lax.stop_gradient(self.values[index]))
            )
        moved = [(i, self._errors[a]) for i, a in enumerate(args) if self._errors[a] is not None]
        if not moved or op in (*COMPARISONS, "sign", "floor", "network"):
            return None
        xs = [jax.lax.stop_gradient(self.values[a]) for a in args]
        if op == "*":
            return sum(error * jnp.abs(xs[1 - i]) for i, error in moved)
        if op in ("+", "-", "neg", "abs", "min", "max", "where", "delay"):
            return sum(error for _, error in moved)
        function, total = _ALWAYS_SAFE.get(op) or OPERATIONS[op].jax, 0
        for i, error in moved:
            shifted = function(*xs[:i], xs[i] + error, *xs[i + 1 :])
            change = jnp.abs(shifted - jax.lax.stop_gradient(self.values[index]))
            total += jnp.where(jnp.isfinite(change), change, 0)
        return total
