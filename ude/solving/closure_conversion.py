"""Turn a jaxpr into a `Field`: every float that it captures becomes an operand.

What is left is structure alone, so it can key the caches: a new weight or constant compiles
nothing, and a changed global can never meet a stale program.

JAX's public `jax.extend` promises no stability. This relies on the names and parameters of the
primitives `jit`, `cond` and `pvary`. If one is renamed, its constants stay in the key: slower, but
still right.
"""

import hashlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ude.core import marks
from ude.core.jaxprs import (
    all_equations,
    apply_equation,
    function_of,
    is_wrapper,
    library_function,
    live_equations,
    unwrapped,
)
from ude.core.mass import Rows
from ude.core.problem import Field
from ude.solving.devices import unplaced

_FEWEST_INCIDENCES = 1024


def lift(closed: Any, fixed: int, identity: Hashable) -> tuple[Field, list[Any], list[int]]:
    """The field, the values that it captured, and which of the jaxpr's later inputs it reads.

    The field takes the jaxpr's first `fixed` inputs, then those later inputs, then the captured
    values. `identity` joins the key only if the jaxpr holds Python functions, such as custom
    derivative rules, whose behaviour its structure does not show.
    """
    lifter = _Lifter()
    invars = list(closed.jaxpr.invars)
    eqns, outvars = lifter.inline(closed, invars, None)
    eqns = live_equations(eqns, outvars)
    read = {v for v in (*outvars, *(v for e in eqns for v in e.invars)) if isinstance(v, core.Var)}
    kept = [i for i, var in enumerate(invars[fixed:]) if var in read]
    lifted = {var: value for var, value in lifter.lifted.items() if var in read}
    invars = [*invars[:fixed], *(invars[fixed + i] for i in kept), *lifted]
    jaxpr = _assemble(closed, lifter.constants, invars, outvars, eqns)
    functions: list[Any] = []
    key = (_fingerprint(jaxpr, functions), identity if functions else None)
    field = Field(_Key(key), jaxpr, core.jaxpr_as_fun(jaxpr), _rules(jaxpr) if functions else "")
    return field, list(lifted.values()), kept


def derived(
    key: Hashable,
    function: Callable[..., Any],
    specs: Sequence[Any],
    rules: str,
    mass: Rows = (),
    lags: int = 0,
) -> Field:
    """A field that is written in terms of others, which `key` names."""
    with jax.default_matmul_precision("highest"), unplaced():
        closed = jax.make_jaxpr(lambda *operands: [function(*operands)])(*specs)
    eqns = live_equations(closed.jaxpr.eqns, closed.jaxpr.outvars)
    closed = core.ClosedJaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts)
    return Field(_Key(key), closed, core.jaxpr_as_fun(closed), rules, mass=mass, lags=lags)


def _rules(jaxpr: Any) -> str:
    """A digest of what the user's own derivative rules compute now. They may read a global."""
    digest = hashlib.sha256()
    for eqn in all_equations(jaxpr):
        ruled = eqn.primitive.name.startswith(("custom_jvp", "custom_vjp", "call_hi_primitive"))
        if not ruled or library_function(eqn):
            continue

        specs = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]
        try:
            traced = jax.make_jaxpr(_derivative_of(eqn))(*specs)
        except Exception:  # A rule that cannot be traced says so if it is ever asked for.
            continue
        digest.update(re.sub(r"0x[0-9a-f]+", "", str(traced)).encode())
        for const in traced.consts:
            digest.update(
                b"?" if isinstance(const, jax.core.Tracer) else np.asarray(const).tobytes()
            )
    return digest.hexdigest()


def _derivative_of(eqn: Any) -> Callable[..., Any]:
    """With respect to the floats that the function is given, but not those that it closes over."""
    first = eqn.params.get("num_consts", 0)
    inputs = enumerate(eqn.invars[first:], first)
    moving = [i for i, var in inputs if not _is_index(var.aval.dtype)]

    def floats(*operands: Any) -> list[Any]:
        return [x for x in apply_equation(eqn, operands) if not _is_index(x.dtype)]

    def derivative(*operands: Any) -> Any:
        function = function_of(moving, floats, operands)
        results, back = jax.vjp(function, *(operands[i] for i in moving))
        return back(results)

    return derivative


class _Key:
    """A long tuple that is hashed once."""

    def __init__(self, parts: Hashable) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.parts == other.parts


class _Lifter:
    def __init__(self) -> None:
        self.lifted: dict[Any, Any] = {}
        self.constants: dict[Any, np.ndarray] = {}

    def capture(self, value: Any, aval: Any) -> Any:
        var = core.Var(aval)
        if isinstance(value, jax.core.Tracer) or not (
            _is_index(aval.dtype) or _is_incidence(value)
        ):
            keep = isinstance(value, jax.Array)
            self.lifted[var] = value if keep else np.asarray(value, aval.dtype)
        else:
            self.constants[var] = np.asarray(value, aval.dtype)
        return var

    def inline(self, closed: Any, inputs: list[Any], caller: Any) -> tuple[list[Any], list[Any]]:
        """The jaxpr's equations over fresh variables, with nested `jit` calls opened."""
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            names[var] = self.capture(value, var.aval)
        eqns: list[Any] = []
        for eqn in jaxpr.eqns:
            atoms = [names[v] if isinstance(v, core.Var) else v for v in eqn.invars]
            # JAX caches the traces of its own functions, with the line that first called them.
            source = caller or eqn.source_info
            if eqn.primitive.name == "jit" or is_wrapper(eqn):
                body = unwrapped(eqn) if is_wrapper(eqn) else eqn.params["jaxpr"]
                inner, outputs = self.inline(body, atoms, source)
                eqns += inner
            elif eqn.primitive.name == "pvary":  # only a mark on a type, inside a `shard_map`
                outputs = atoms
            else:
                atoms = [self.operand(eqn, i, atom) for i, atom in enumerate(atoms)]
                outputs = [core.Var(v.aval) for v in eqn.outvars]
                eqn_ = eqn.replace(invars=atoms, outvars=outputs, source_info=source)
                eqns.append(self.open_branches(eqn_) if eqn.primitive.name == "cond" else eqn_)
            names.update(zip(eqn.outvars, outputs, strict=True))
        return eqns, [names[v] if isinstance(v, core.Var) else v for v in jaxpr.outvars]

    def operand(self, eqn: Any, position: int, atom: Any) -> Any:
        if isinstance(atom, core.Var) or _is_index(atom.aval.dtype):
            return atom
        name = eqn.primitive.name
        exponent = name == "pow" and position == 1
        filler = name in ("pad", "broadcast_in_dim") and not np.any(atom.val)
        return atom if exponent or filler else self.capture(atom.val, atom.aval)

    def open_branches(self, eqn: Any) -> Any:
        """Pass the constants of a `cond`'s branches in as further operands."""
        parts = []
        for branch in eqn.params["branches"]:
            lifter = _Lifter()
            parts.append((branch, lifter, *lifter.inline(branch, branch.jaxpr.invars, None)))
        if any(lifter.constants for _, lifter, _, _ in parts):
            return eqn
        extra = {var: value for _, lifter, _, _ in parts for var, value in lifter.lifted.items()}
        branches = tuple(
            _assemble(branch, {}, [*branch.jaxpr.invars, *extra], outvars, eqns)
            for branch, _, eqns, outvars in parts
        )
        operands = [self.capture(value, var.aval) for var, value in extra.items()]
        params = {**eqn.params, "branches": branches}
        return eqn.replace(invars=[*eqn.invars, *operands], params=params)


def _is_index(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.bool_)


def _is_incidence(value: Any) -> bool:
    """A large matrix of whole numbers and mostly zeros, as a stoichiometry is, is structure too."""
    if np.ndim(value) != 2 or np.size(value) < _FEWEST_INCIDENCES:
        return False
    matrix = np.asarray(value)
    sparse = 0 < 4 * np.count_nonzero(matrix) <= matrix.size
    return bool(sparse and np.all(matrix == matrix.round()))


def _assemble(like: Any, constants: dict, invars: list, outvars: list, eqns: list) -> Any:
    info = like.jaxpr.debug_info.with_unknown_names()
    jaxpr = core.Jaxpr(list(constants), invars, outvars, eqns, like.jaxpr.effects, info)
    return core.ClosedJaxpr(jaxpr, list(constants.values()))


def _fingerprint(value: Any, functions: list[Any]) -> Hashable:
    """A hashable stand-in for a jaxpr or for a parameter of one of its equations."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return tuple(_walk(value, functions))
    if isinstance(value, tuple | list):
        return tuple(_fingerprint(item, functions) for item in value)
    if isinstance(value, np.ndarray | np.generic | float):
        array = np.asarray(value)
        return array.dtype.str, array.shape, array.tobytes()
    if callable(value) or hasattr(value, "call_wrapped") or not isinstance(value, Hashable):
        functions.append(value)
        return None
    return value


def _walk(closed: Any, functions: list[Any]) -> Iterator[Hashable]:
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers.setdefault(atom, len(numbers))

    yield tuple((name(v), v.aval) for v in (*jaxpr.constvars, *jaxpr.invars))
    for const in getattr(closed, "consts", ()):
        if isinstance(const, jax.core.Tracer):  # left from closure conversion; an operand holds it
            continue
        plain = not jnp.issubdtype(jnp.result_type(const), jax.dtypes.extended)
        yield _fingerprint(np.asarray(const), functions) if plain else object()
    for eqn in jaxpr.eqns:
        params = tuple((k, _fingerprint(v, functions)) for k, v in eqn.params.items())
        if eqn.primitive.name == "call_hi_primitive":  # Its parameter does not show what it does.
            yield _fingerprint(unwrapped(eqn), functions)
        yield eqn.primitive, params, marks.of(eqn), tuple(map(name, (*eqn.invars, *eqn.outvars)))
    yield tuple(map(name, jaxpr.outvars))
