"""Choose the engine and the method, and say why."""

from typing import Any

import jax
from jaxtyping import PyTree

from ude.core.errors import InputError
from ude.core.problem import Field, Plan
from ude.solving.options import choose


def method_name(method: Any) -> str:
    return method if isinstance(method, str) else type(method).__name__.lower()


def make_plan(
    field: Field, engine: str, method: Any, fixed: bool, max_steps: int, y0: PyTree
) -> tuple[Plan, str]:
    methods = ("tsit5",) if fixed else ("tsit5", "kvaerno5")
    return Plan(field, "diffrax", methods if method is None else (method,), fixed, max_steps), ""
