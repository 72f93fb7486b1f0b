"""One step of a diffrax solver. Time is the distance from the start, so it always rises."""

# Pyright misreads the modules and the enumerations of Equinox.
# pyright: reportArgumentType=false, reportCallIssue=false, reportAttributeAccessIssue=false
# pyright: reportIncompatibleVariableOverride=false, reportIncompatibleMethodOverride=false

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jaxtyping import Array, PyTree

from ude.core import stiffness, tableaus
from ude.core.mass import Rows

_THEIRS = {
    "tsit5": diffrax.Tsit5,
    "dopri5": diffrax.Dopri5,
    "dopri8": diffrax.Dopri8,
    "kvaerno5": diffrax.Kvaerno5,
}

Rates = Callable[[Array, Array], Array]


class Carried(NamedTuple):
    """What passes from one step to the next and has a derivative."""

    y: Array
    memory: PyTree
    """The floats of the solver's state, such as its last slope."""


class Taken(NamedTuple):
    end: Carried
    error: Array
    dense: PyTree


def where(chosen: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(chosen, a, b), new, old)


def _is_runge_kutta(x: Any) -> bool:
    return isinstance(x, diffrax.AbstractRungeKutta)


class _Polynomial(diffrax.AbstractLocalInterpolation):
    """The start, and the terms in each power of the share of the step."""

    t0: Array
    t1: Array
    y0: Array
    terms: Array

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Array:
        share = (t0 - self.t0) / (self.t1 - self.t0)
        return self.y0 + functools.reduce(
            lambda sum, x: (sum + x) * share, self.terms[::-1], 0 * self.y0
        )


def _combined(weights: np.ndarray, stages: Any) -> Any:
    """Weights of zero are left out."""
    return sum((float(w) * k for w, k in zip(weights, stages, strict=False) if w), 0 * stages[0])


@functools.cache
def _named(name: str) -> Any:
    """diffrax's own where it has the method, so that the engines check each other."""
    if name in _THEIRS:
        return _THEIRS[name]
    _, order, tables, _ = tableaus.tableau(name)
    a = tables["A"]
    rows = tuple(row[:i] for i, row in enumerate(a) if i)

    def dense(*, t0: Array, t1: Array, y0: Array, y1: Array, k: Array) -> _Polynomial:
        return _Polynomial(t0, t1, y0, jnp.stack([_combined(row, k) for row in tables["DENSE"]]))

    class Explicit(diffrax.AbstractERK):
        tableau: ClassVar = diffrax.ButcherTableau(
            tables["NODES"][1:], a[-1], tables["ERROR"], rows
        )
        interpolation_cls: ClassVar = staticmethod(dense)

        def order(self, terms: Any) -> int:
            return order

    return Explicit


class _Rosenbrock(diffrax.AbstractAdaptiveSolver):
    """As in rosenbrock.h, which diffrax lacks."""

    name: str
    mass: np.ndarray
    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar = _Polynomial

    def order(self, terms: Any) -> int:
        return tableaus.tableau(self.name).error_order

    def init(self, *_: Any) -> None:
        return None

    def func(self, terms: Any, t0: Array, y0: Array, args: Any) -> Array:
        return terms.vf(t0, y0, args)

    def step(self, terms: Any, t0: Array, t1: Array, y0: Array, args: Any, *_: Any) -> tuple:
        def rates(time: Array, y: Array) -> Array:
            return terms.vf(time, y, args)

        tables, mass = tableaus.tableau(self.name).tables, self.mass.astype(y0.dtype)
        h = jnp.where(t1 > t0, t1 - t0, 1)  # A trajectory that waits takes a step of no length.
        # An infinite slope is left out. Error control covers for it.
        in_time, jacobian = (
            jnp.where(jnp.isfinite(x), x, 0) for x in jax.jacfwd(rates, (0, 1))(t0, y0)
        )
        factors = jax.scipy.linalg.lu_factor(mass / (float(tables["GAMMAS"][0]) * h) - jacobian)

        def stage(k: Array, row: tuple) -> tuple[Array, Array]:
            place, a, coupling, node, gamma = row
            y = y0 + jnp.sum(a[:, None] * k, axis=0)
            memory = jnp.sum(mass * jnp.sum(coupling[:, None] * k, axis=0), axis=1) / h
            right = rates(t0 + node * h, y) + memory + gamma * h * in_time
            return k.at[place].set(jax.scipy.linalg.lu_solve(factors, right)), y

        rows = [tables[name].astype(y0.dtype) for name in ("A", "COUPLING", "NODES", "GAMMAS")]
        blank = jnp.zeros((len(rows[0]), len(y0)), y0.dtype)
        k, ys = jax.lax.scan(stage, blank, (np.arange(len(blank)), *rows))
        dense = {"y0": y0, "terms": jnp.stack([_combined(row, k) for row in tables["DENSE"]])}
        return ys[-1] + k[-1], k[-1], dense, None, diffrax.RESULTS.successful


class Method:
    def __init__(
        self, method: Any, rtol: Array, atol: Array, mass: Rows, *, reverse: bool = False
    ) -> None:
        def looped(solver: Any) -> Any:
            # The default loop over the stages has reverse-mode derivatives only, and gives each
            # trajectory its own gradient of the weights.
            if not _is_runge_kutta(solver):
                return solver
            kind = "bounded" if reverse else "lax"
            return eqx.tree_at(lambda s: s.scan_kind, solver, kind, is_leaf=lambda x: x is None)

        table = tableaus.tableau(method) if tableaus.has_tableau(method) else None
        if table and table.family == "rosenbrock":
            solver = _Rosenbrock(method, np.array(mass) if mass else np.eye(atol.shape[-1]))
        else:
            solver = _named(method)() if isinstance(method, str) else method
        solver = jax.tree.map(looped, solver, is_leaf=_is_runge_kutta)
        self.solver = _with_tolerances(solver, rtol, atol)
        self.is_implicit = isinstance(solver, diffrax.AbstractImplicitSolver | _Rosenbrock)
        self.interpolates = table.interpolates if table else not self.is_implicit
        """False if the interpolant is of a far lower order than the steps."""

    @property
    def error_order(self) -> float:
        return self.solver.error_order(self._terms(lambda t, y: y))

    def _terms(self, rates: Rates) -> Any:
        """An implicit-explicit method takes all of the model implicitly."""
        term = diffrax.ODETerm(lambda time, y, _: rates(jnp.asarray(time, y.dtype), y))
        if isinstance(getattr(self.solver, "tableau", None), diffrax.MultiButcherTableau):
            return diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: jnp.zeros_like(y)), term)
        return term

    def begin(self, rates: Rates, t0: Array, t1: Array, y: Array) -> tuple[Carried, PyTree]:
        """Also gives the rest of the solver's state, which has no derivative."""
        state = self.solver.init(self._terms(rates), t0, t1, y, None)
        memory, flags = eqx.partition(jax.tree.map(jnp.asarray, state), eqx.is_inexact_array)
        return Carried(y, memory), flags

    def step(
        self, rates: Rates, t0: Array, t1: Array, start: Carried, flags: PyTree, restart: Array
    ) -> tuple[Taken, tuple[PyTree, Array]]:
        """Also gives the new flags, and whether the solver did what it could."""
        if not _is_runge_kutta(self.solver):
            # To diffrax `made_jump` is a jump of the rate only: these keep their earlier states.
            start, flags = where(restart, self.begin(rates, t0, t1, start.y), (start, flags))
        y1, error, dense, state, result = self.solver.step(
            self._terms(rates), t0, t1, start.y, None, eqx.combine(start.memory, flags), restart
        )
        memory, flags = eqx.partition(jax.tree.map(jnp.asarray, state), eqx.is_inexact_array)
        error = jnp.zeros_like(y1) if error is None else error
        return Taken(Carried(y1, memory), error, dense), (
            flags,
            result == diffrax.RESULTS.successful,
        )

    def inside(self, dense: PyTree, share: Array) -> Array:
        """The interpolant, which is linear in `dense`."""
        zero = jnp.zeros_like(share)
        return self.solver.interpolation_cls(t0=zero, t1=zero + 1, **dense).evaluate(share)

    def pace(self, dense: PyTree, share: Array) -> Array:
        """The interpolant's slope."""
        return jax.jvp(lambda share: self.inside(dense, share), (share,), (0 * share + 1,))[1]


def _with_tolerances(solver: Any, rtol: Array, atol: Array) -> Any:
    """An implicit solver takes the tolerances that it was not given from the solve."""
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        return solver
    unset = diffrax.Kvaerno5().root_finder.rtol
    for name, value in {"rtol": rtol, "atol": atol, "norm": optx.rms_norm}.items():
        if getattr(solver.root_finder, name, None) is unset:
            solver = eqx.tree_at(lambda s, name=name: getattr(s.root_finder, name), solver, value)
    return solver


def is_pinned(k: Array, scale: Array) -> Array:
    """Whether stability set the size of a Tsit5 step with these stages. See `stiffness.py`."""
    *_, sixth, seventh = diffrax.Tsit5.tableau.a_lower
    apart = (seventh - np.append(sixth, 0)).astype(k.dtype)
    states = jnp.sum(apart[:, None] * k[:6], axis=0)
    return optx.rms_norm((k[6] - k[5]) / scale) > stiffness.PINNED * optx.rms_norm(states / scale)
