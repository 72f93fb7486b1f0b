"""Check a solve's mass matrix and its index, and keep what it returns consistent."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ude.core.errors import InputError
from ude.core.jaxprs import is_fragile
from ude.core.mass import Rows, consistent, mass_of, times
from ude.core.problem import Field, Operands
from ude.solving.closure_conversion import derived
from ude.solving.state import as_array, is_traced


def read_mass(mass: Any, size: int) -> Rows:
    matrix = as_array(mass, "mass")
    if is_traced(matrix):
        raise InputError(
            "mass must be known when the solve is traced: make it with NumPy. For one that is "
            "estimated or depends on the state, call jnp.linalg.solve in the model."
        )
    matrix = np.diag(matrix) if matrix.ndim == 1 else np.asarray(matrix)
    if matrix.shape != (size,) * 2 or not np.isfinite(matrix).all():
        raise InputError(
            f"mass has shape {np.shape(mass)}. It must hold finite numbers, in a square of side "
            f"{size} or as its diagonal: one for each number in the state."
        )
    return tuple(map(tuple, matrix.astype(float).tolist()))


def with_mass(field: Field, mass: Any, dosed: bool) -> Field:
    """One that can be inverted leaves an ordinary model."""
    field = _with_rows(field, read_mass(mass, field.size))
    if field.mass and field.lags and dosed:
        raise InputError("Doses cannot go with both a delay and constraints. Leave one out.")
    _check_index(field)
    return field


@functools.lru_cache(maxsize=64)
def _with_rows(field: Field, rows: Rows) -> Field:
    mass = mass_of(rows)
    if len(mass.left):
        return dataclasses.replace(field, mass=rows)

    def rates(time: Array, y: Array, row: Array, *params: Array) -> Array:
        return times(mass.inverse, field(time, y, row, params))

    return derived((field, rows), rates, field.inputs, field.rules, lags=field.lags)


@functools.lru_cache(maxsize=64)
def _check_index(field: Field) -> None:
    """Refuses constraints whose Jacobian is singular at all of several arbitrary points."""
    if not field.mass or is_fragile(field.jaxpr):
        return
    mass, rng, dtype = mass_of(field.mass), np.random.default_rng(0), field.dtype
    # Weights of one sign would saturate a network, and a constant of the other spoil a logarithm.
    points = [
        np.stack(
            [
                rng.uniform(0 if x.size < 16 and i % 2 else -1, 1, x.shape) / (1 + i // 2)
                for i in range(8)
            ]
        )
        for x in field.inputs
    ]
    points[1][::2] = np.abs(points[1][::2])
    points = [x.astype(like.dtype) for x, like in zip(points, field.inputs, strict=True)]
    slopes = jax.vmap(jax.jacfwd(lambda time, y, row, *params: field(time, y, row, params), 1))
    with jax.ensure_compile_time_eval():
        found = np.asarray(jax.jit(slopes).lower(*points).compile()(*points), float)
    blocks = [mass.left @ x @ mass.right for x in found if np.isfinite(x).all()]
    scaled = [x / np.where(x.any(axis=1), np.abs(x).max(axis=1), 1)[:, None] for x in blocks]
    scaled = [x / np.where(x.any(axis=0), np.abs(x).max(axis=0), 1) for x in scaled]
    if not scaled or any(
        np.linalg.matrix_rank(x, 100 * np.finfo(dtype).eps) == len(x) for x in scaled
    ):
        return
    place = int(np.abs(np.linalg.svd(scaled[-1])[0][:, -1] @ mass.left).argmax())
    raise InputError(
        f"The constraints have an index above 1: the constraint in row {place} does not determine "
        "a state with no rate. Differentiate it in time, and put in the rates, until one appears."
    )


def consistent_start(field: Field, problem: Operands[Array]) -> Float[Array, " d"]:
    return consistent_state(
        field, 0 * problem.saves[0], problem.y0, problem.row_at(0), problem.params
    )


def consistent_saves(field: Field, problem: Operands[Array], ys: Array) -> Float[Array, "t d"]:
    """After doses have been added to them."""
    rows, solved = jax.vmap(problem.row_at)(problem.saves), ~jnp.isnan(ys).any(1, keepdims=True)
    # Zero times NaN is NaN, so a save that was not reached borrows the start.
    times, states = jnp.where(solved[:, 0], problem.saves, 0), jnp.where(solved, ys, problem.y0)
    each = jax.vmap(lambda t, y, row: consistent_state(field, t, y, row, problem.params))
    found = each(times, states, rows)
    return jnp.where(solved, found, ys)


def consistent_state(field: Field, time: Array, y: Array, row: Array, params: tuple) -> Array:
    def rates(y: Array, fixed: tuple) -> Array:
        time, row, params = fixed
        return field(time, y, field.resting(row, y), params)

    return consistent(field.mass, rates, y, (time, row, params))
