"""The probe: one tangent of all that wants a gradient, which reverse mode holds to the tolerance.

Error control sees only the sum of its parts' effects. So each part is sized to move the states by
about their own size, and none hides another.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ude.core.control import default_tolerances, scattered
from ude.core.jaxprs import is_fragile
from ude.core.problem import Operand, Operands, Plan

_WEIGHTS = 16  # An array with this many numbers is taken for a network's, whose units are 1.
_BOOST = 100  # A small parameter's effect is the one that the states' own errors cannot show.


def probe(
    plan: Plan, problem: Operands[Operand], wanted: Operands[bool]
) -> Operands[Operand | None]:
    y0, atol = problem.y0, problem.atol
    size = jnp.abs(y0.value) + atol.value / default_tolerances(plan.field.dtype)[1]
    sizes = {"y0": Operand(size, y0.own or atol.own)}
    sizes["jumps"] = sizes["y0"]._replace(value=size[:, :, None])
    params = enumerate(zip(problem.params, wanted.params, strict=True))
    small = [i for i, (x, w) in params if w and math.prod(x.value.shape[2:]) < _WEIGHTS]
    reaches = _reaches(plan, problem, size, small) if small and not plan.fixed else {}
    found = []
    for i, (x, is_wanted) in enumerate(zip(problem.flat(), wanted.flat(), strict=True)):
        if not is_wanted:
            found.append(None)
            continue
        shape, dtype = x.value.shape[2:], x.value.dtype
        pattern = jnp.asarray(scattered(shape, dtype, 101 * i)[None, None])
        name = Operands._fields[min(i, len(problem.tables()))]
        if name in sizes:
            found.append(sizes[name]._replace(value=sizes[name].value * pattern))
        elif (place := i - len(problem.tables())) in reaches:
            found.append(Operand(reaches[place] * pattern, True))
        else:
            scale = {"params": math.prod(shape[1:]) ** -0.5, "rows": 1, "stops": 0}[name]
            found.append(Operand(scale * pattern, False))
    return Operands.of(found)


def _reaches(
    plan: Plan, problem: Operands[Operand], size: Array, places: list[int]
) -> dict[int, Array]:
    """Each parameter's own size; or, if it is small, the change that would matter, up to 1.

    So an amplitude of 0 or 1e-12 is probed with 1, and a constant of 1e-9 mol with 1e-9.
    """
    own = {i: jnp.abs(problem.params[i].value) for i in places}
    if is_fragile(plan.field.jaxpr):
        return {i: jnp.maximum(value, 1) for i, value in own.items()}

    def effect(size: Array, y0: Array, saves: Array, rows: Array, *params: Array) -> dict:
        def change(moved: dict[int, Array]) -> Array:
            given = [moved.get(i, x) for i, x in enumerate(params)]
            rates = plan.field(0.37 * saves[-1], y0, plan.field.resting(rows[-1], y0), given)
            return saves[-1] * jnp.sum(rates / size * scattered(y0.shape, y0.dtype))

        return jax.grad(change)({i: params[i] for i in places})

    values = [size, *(x.value for x in (problem.y0, problem.saves, problem.rows, *problem.params))]
    lead = [x.shape[:2] for x in values]
    for axis in (1, 0):
        axes = [0 if n[axis] != 1 else None for n in lead]
        effect = jax.vmap(effect, axes, axis_size=next((n[axis] for n in lead if n[axis] != 1), 1))
    single = (jnp.squeeze(x, [a for a in (0, 1) if x.shape[a] == 1]) for x in values)
    return {
        i: jnp.fmax(own[i], jnp.fmin(_BOOST / jnp.abs(slope), 1)).astype(own[i].dtype)
        for i, slope in effect(*single).items()
    }
