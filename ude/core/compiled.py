"""Compiled programs that can be released one by one.

`jax.jit` keeps thousands, at megabytes each, for as long as their function lives. So each program
here has a function of its own, and JAX lets go of it when this module does.
"""

import collections
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.core
from jax.extend.core import get_opaque_trace_state

from ude.core.errors import note, noting
from ude.core.jaxprs import all_equations
from ude.core.platform import default_platform

P = ParamSpec("P")
T = TypeVar("T")
MOST_PROGRAMS = 48
"""That are kept between fits. A new function, or data of a new shape, makes new ones."""
_NEVER_MORE = 2048
_programs: "collections.OrderedDict[Hashable, _Program]" = collections.OrderedDict()
"""The least recently used comes first."""
_lock = threading.Lock()

_SMALL, _SMALL_IF_SELDOM = 2**15, 2**20  # numbers in an array
_HASTY: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    **({"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}),
}
"""With these, XLA's CPU compiler takes a fraction of the time, and its loops run slower."""
with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def _is_light(jaxpr: Any, small: int) -> bool:
    """Whether XLA's own share of the work is too small to repay optimising it."""
    for eqn in all_equations(jaxpr):
        fused = getattr(eqn.params.get("plan"), "engine", "fused") == "fused"
        sizes = (math.prod(getattr(v.aval, "shape", ())) for v in (*eqn.invars, *eqn.outvars))
        if not fused or eqn.primitive.name in ("while", "scan") or max(sizes, default=0) > small:
            return False
    return True


def _is_eager_on_cpu() -> bool:
    return default_platform() == "cpu" and get_opaque_trace_state() == _EAGER


class _Program:
    def __init__(
        self, function: Callable[..., Any], structure: Any, fixed: tuple, small: int
    ) -> None:
        traced: dict[str, Any] = {}

        def run(arrays: list[Any]) -> Any:
            leaves = [x if a is None else a for a, x in zip(arrays, fixed, strict=True)]
            args, options = structure.unflatten(leaves)
            with noting() as traced["notes"]:
                found, traced["rest"] = eqx.partition(function(*args, **options), eqx.is_array)
            return found

        run.__name__ = function.__name__
        self._run, self._hasty = jax.jit(run), jax.jit(run, compiler_options=_HASTY)
        self._traced, self._small, self._light, self.used = traced, small, None, True

    def __call__(self, arrays: list[Any]) -> Any:
        if (plain := _is_eager_on_cpu()) and self._light is None:
            self._light = _is_light(self._hasty.trace(arrays).jaxpr, self._small)
        found, self.used = (self._hasty if plain and self._light else self._run)(arrays), True
        for message in self._traced["notes"]:
            note(message)
        return eqx.combine(found, self._traced["rest"])


def compiled(function: Callable[P, T], small: int = _SMALL) -> Callable[P, T]:
    """As `eqx.filter_jit`. What its tracing warned of is noted at every call."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten((args, options))
        arrays = [x if eqx.is_array(x) else None for x in leaves]
        fixed = tuple(x if a is None else None for a, x in zip(arrays, leaves, strict=True))
        shapes = tuple((a.shape, a.dtype) for a in arrays if a is not None)
        key = function, structure, fixed, shapes
        with _lock:
            if (program := _programs.get(key)) is None:
                program = _programs[key] = _Program(function, structure, fixed, small)
                if len(_programs) > _NEVER_MORE:
                    _programs.popitem(last=False)
            _programs.move_to_end(key)
        return program(arrays)

    return call


def compiled_to_run_seldom(function: Callable[P, T]) -> Callable[P, T]:
    return compiled(function, _SMALL_IF_SELDOM)


def release(keep: int) -> int:
    """Drops the oldest down to `keep`, but none used since the last call. Returns how many."""
    with _lock:
        idle = [key for key, program in _programs.items() if not program.used]
        dropped = [_programs.pop(key) for key in idle[: max(len(_programs) - keep, 0)]]
        for program in _programs.values():
            program.used = False
    return len(dropped)


@contextlib.contextmanager
def releasing() -> Iterator[None]:
    """Around a fit. Its own programs stay, however many they are."""
    try:
        yield
    finally:
        release(MOST_PROGRAMS)
