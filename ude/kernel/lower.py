"""Run a jaxpr over cells, which builds its IR."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ude.core.jaxprs import live_equations, scan_layout, unwrapped, user_call, user_line
from ude.core.linear import linear_p
from ude.kernel import scalar_rules
from ude.kernel.array_rules import ARRAY_RULES
from ude.kernel.arrays import Arrays, Cells
from ude.kernel.graph import Loop, Unsupported
from ude.kernel.linear_algebra import EXPANSIONS
from ude.kernel.scalar_rules import SCALAR_RULES, select_n
from ude.kernel.schedule import needed
from ude.kernel.sparse import ScalarArrays

# A call is opened. Its derivative rule, if it has one, was applied when the jaxpr was traced.
_CALLS = {
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}
# These of Equinox and Lineax are written in JAX.
_PLAIN = (
    *("linear_solve", "maybe_set", "nonbatchable", "nondifferentiable_backward", "nontraceable"),
    *("select_if_vmap", "unvmap_all", "unvmap_any", "unvmap_max"),
)
_RANDOM = "random numbers have no fused form"
_LONGEST_SCAN = 256
_OWN = ("cond", "scan", "while", "custom_linear_solve", "empty", "empty2", "platform_index")
PRIMITIVES = frozenset((*SCALAR_RULES, *ARRAY_RULES, *EXPANSIONS, *_CALLS, *_PLAIN, *_OWN))


def lower(arrays: Arrays, closed: Any, inputs: Sequence[Cells]) -> list[Cells]:
    """The jaxpr's outputs. Raises `Unsupported`, with the user's line."""
    return _run(arrays, closed, inputs, outermost=True)


def _run(arrays: Arrays, closed: Any, inputs: Sequence[Cells], outermost: bool = False) -> list:
    jaxpr = getattr(closed, "jaxpr", closed)
    known: dict[Any, Any] = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        known[var] = _constant(arrays, value)

    def read(atom: Any) -> Cells:
        return _constant(arrays, atom.val) if isinstance(atom, core.Literal) else known[atom]

    for eqn in live_equations(jaxpr.eqns, jaxpr.outvars):
        try:
            results = _apply(arrays, eqn, [read(atom) for atom in eqn.invars])
        except Unsupported as error:
            line, call = (user_line(eqn), user_call(eqn)) if outermost else (None, "")
            place = f", in {call} ({line})" if call else f" ({line})" if line else ""
            raise Unsupported(f"{error}{place}") from None
        results = results if eqn.primitive.multiple_results else [results]
        for var, result in zip(eqn.outvars, results, strict=True):
            known[var] = result if isinstance(result, scalar_rules.Bits) else np.asarray(result)
    outputs = [read(atom) for atom in jaxpr.outvars]
    if any(isinstance(x, scalar_rules.Bits) for x in outputs):
        raise Unsupported("the model works on the bits of a number")
    return outputs


def _raises(callback: Any) -> bool:
    """Whether it is the one behind `equinox.error_if`. In a kernel, that trajectory fails."""
    return getattr(callback.callback_func, "__module__", "") == "equinox._errors"


def _constant(arrays: Arrays, value: Any) -> Cells:
    _check_type(jnp.result_type(value))
    return arrays.constant(np.asarray(value))


def _check_type(dtype: Any) -> None:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise Unsupported(_RANDOM)
    if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise Unsupported(f"the model computes with {dtype} values")


def _check_width(given: Any, result: Any) -> None:
    """Every number is held as the solve's float, which would neither round nor wrap as these do."""
    if result.itemsize < 4 and jnp.bool_ not in (given, result):
        raise Unsupported(f"the model computes with {result} values")


def _apply(arrays: Arrays, eqn: Any, operands: list[Cells]) -> Any:
    name, params, graph = eqn.primitive.name, eqn.params, arrays.graph
    if name == "bitcast_convert_type" or any(isinstance(x, scalar_rules.Bits) for x in operands):
        return scalar_rules.apply(arrays, eqn, *operands)
    if name.startswith(("random_", "threefry")):
        raise Unsupported(_RANDOM)
    if name in _PLAIN or eqn.primitive is linear_p:
        plain = jax.make_jaxpr(functools.partial(eqn.primitive.impl, **params))
        results = _run(arrays, plain(*(var.aval for var in eqn.invars)), operands)
        return results if eqn.primitive.multiple_results else results[0]
    if name == "pure_callback" and _raises(params["callback"]):
        return [arrays.constant(np.full(var.aval.shape, np.nan)) for var in eqn.outvars]
    if name == "call_hi_primitive":
        return _run(arrays, unwrapped(eqn), operands)
    if name not in PRIMITIVES:
        raise Unsupported(f'the operation "{name}" has no fused form')
    if name in _CALLS:
        return _run(arrays, params[_CALLS[name]], operands)
    if name == "platform_index":  # JAX chooses among ways to one result, as in `jnp.diagonal`
        if None not in params["platforms"]:
            raise Unsupported("the model has code for some platforms only")
        return arrays.constant(np.array(params["platforms"].index(None)))
    if name == "cond" and None in params.get("branches_platforms", ()):
        general = params["branches"][params["branches_platforms"].index(None)]
        return _run(arrays, general, operands[1:])
    if name == "cond":
        # Every branch runs, and one result is selected.
        branches = [_run(arrays, branch, operands[1:]) for branch in params["branches"]]
        choose = functools.partial(select_n, graph)
        return [arrays.map(choose, operands[0], *cases) for cases in zip(*branches, strict=True)]
    if name == "scan":
        return _scan(arrays, eqn, operands)
    if name == "while":
        return _while(arrays, eqn, operands)
    if name == "custom_linear_solve":
        first, counts = sum(params["const_lengths"][:2]), params["const_lengths"]
        given = [*operands[first : first + counts[2]], *operands[sum(counts) :]]
        return _run(arrays, params["jaxprs"].solve, given)
    for atom in (*eqn.invars, *eqn.outvars):
        _check_type(atom.aval.dtype)
    if name in EXPANSIONS:
        specs = tuple(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars)
        results = _run(arrays, _expansion(name, specs, **params), operands)
        return results if eqn.primitive.multiple_results else results[0]
    if name in ("empty", "empty2"):
        return arrays.constant(np.zeros(eqn.outvars[0].aval.shape))
    if name in ARRAY_RULES:
        return ARRAY_RULES[name](arrays, *operands, **params)
    dtype = eqn.invars[0].aval.dtype
    _check_width(dtype, eqn.outvars[0].aval.dtype)
    if name == "convert_element_type":
        params = {**params, "source": dtype}
        if jnp.issubdtype(params["new_dtype"], jnp.floating):
            return operands[0]
    if name == "erf_inv":
        params = {"double": arrays.dtype == np.float64}
    # Integers are held as floats.
    if name in ("and", "or", "xor", "not") and dtype != jnp.bool_:
        raise Unsupported("the model works on the bits of integers")
    result = arrays.map(functools.partial(SCALAR_RULES[name], graph, **params), *operands)
    if dtype.kind == "u" and name in ("sub", "neg"):
        span = arrays.constant(np.array(2.0 ** (8 * dtype.itemsize)))
        below = arrays.op("lt", result, arrays.constant(np.zeros(())))
        return arrays.op("select", below, arrays.op("add", result, span), result)
    whole = name == "div" and jnp.issubdtype(dtype, jnp.integer)
    return arrays.op("trunc", result) if whole else result


@functools.lru_cache(maxsize=256)
def _expansion(name: str, specs: tuple, **params: Any) -> Any:
    return jax.make_jaxpr(functools.partial(EXPANSIONS[name], **params))(*specs)


def _while(arrays: Arrays, eqn: Any, operands: list[Cells]) -> list[Cells]:
    """A loop that stays one, since each trajectory has its own number of turns."""
    if isinstance(arrays, ScalarArrays):
        raise Unsupported("so large a model cannot hold a while_loop")
    graph, params, tests = arrays.graph, eqn.params, eqn.params["cond_nconsts"]
    fixed = tests + params["body_nconsts"]
    start = operands[fixed:]
    edges = np.cumsum([0, *(x.size for x in start)])

    def like_start(nodes: list) -> list[Cells]:
        return [
            arrays.from_nodes(nodes[at : at + x.size], x.shape)
            for at, x in zip(edges, start, strict=False)
        ]

    def with_test(values: list[Cells]) -> list:
        (goes_on,) = _run(arrays, params["cond_jaxpr"], [*operands[:tests], *values])
        return [graph.real(arrays.scalar(cell)) for x in (*values, goes_on) for cell in x.flat]

    carried = [graph.node("carried", data=len(graph.nodes)) for _ in range(edges[-1])]
    turned = _run(arrays, params["body_jaxpr"], [*operands[tests:fixed], *like_start(carried)])
    following, body = with_test(turned), dict.fromkeys(carried)
    for node in needed(following):
        if any(x in body for x in node.args):
            body[node] = None
    read = (x for x in (*following, *(x for node in body for x in node.args)) if x not in body)
    parts = Loop((*carried,), (*following,), (*body,)[len(carried) :])
    loop = graph.node("loop", *with_test(start), *dict.fromkeys(read), data=parts)
    return like_start([graph.node("result", loop, data=i) for i in range(len(carried))])


def _scan(arrays: Arrays, eqn: Any, operands: list[Cells]) -> list[Cells]:
    """Unroll a loop of known length."""
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    if not 0 < length <= _LONGEST_SCAN:
        raise Unsupported(f"a loop runs {length} times, and only 1 to {_LONGEST_SCAN} are unrolled")
    whole, carried = scan_layout(eqn)
    fixed, carry, rows = operands[: whole - carried], operands[whole - carried : whole], {}
    for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        results = _run(
            arrays, body, [*fixed, *carry, *(np.asarray(x[i]) for x in operands[whole:])]
        )
        carry, rows[i] = results[:carried], results[carried:]
    return [*carry, *map(np.stack, zip(*(rows[i] for i in range(length)), strict=True))]
