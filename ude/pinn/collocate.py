"""`collocate`: from equations, constraints and data to trained fields.

Each residual is weighted by how much it responds to the weights, so units do not matter. A
`Parameter` moves in units of its guess, unless the residuals would feel that far less, or far more,
than they feel the weights. Points move to where new ones show a far larger residual. If the fields
end over 100 times larger or 1,000 times smaller than their scale, training starts again.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from ude.core.errors import InputError
from ude.pinn.domain import Domain
from ude.pinn.fields import Fields, check_sizes, judge
from ude.pinn.programs import Programs, first_order, marquardt
from ude.pinn.terms import LossTerm, Points, make_terms
from ude.pinn.unknowns import Function, Unknowns

_DATA_WEIGHTS = (1.0, 3e-2, 1e-3)
_FELT = (1e-3, 1e2)  # How much a parameter's unit may move a residual, beside the weights.


def collocate(
    equations: Function,
    domain: Mapping[str, tuple[float, float]],
    fields: Iterable[str] | Mapping[str, ArrayLike],
    *,
    periodic: bool | Iterable[str] = False,
    constraints: Sequence[tuple[Any, Function]] = (),
    parameters: Mapping[str, Any] | None = None,
    data: Any = None,
    data_weight: float | None = None,
    hidden: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    activation: str | Callable[..., Any] = "tanh",
    points: int | None = None,
    steps: int | None = None,
    tolerance: float = 1e-7,
    optimizer: optax.GradientTransformation | None = None,
    seed: int = 0,
    progress: Callable[[int, float], bool | None] | None = None,
) -> Fields:
    """Train a network for each unknown function until `equations(v, d)` is zero on the domain.

    At one point, `v.name` is a coordinate, a field or a parameter, `d("u", "x", "t")` is a partial
    derivative of a field, and `d(lambda v, d: ..., "x")` is one of an expression. It always
    computes in float64.

    Args:
        equations: Returns the residuals at one point, as any pytree of arrays.
        domain: The ends of each coordinate, by name.
        fields: Names, or a constant guess for each. A guess sets the field's shape and its scale.
        periodic: The coordinates that wrap around, or True for all.
        constraints: `(where, function)` pairs. `where` is "boundary", "inside", "mean", or values
            of coordinates, such as `{"t": 0}`.
        parameters: By name, a `Parameter`, a floating array or a network to train, or a number. A
            network is an unknown term, called as `v.growth(v.u)`, and is not rescaled.
        data: A DataFrame or a dict with a column for each coordinate and each observed field.
            NaN is a missing value.
        data_weight: How much the data counts against the equations. By default it falls from 1
            to 0.001, so that the equations hold and the noise stays in the data's residual. Give 1
            or more if the equations are only roughly right.
        hidden, activation: The networks' widths, for all fields or by name, and their activation.
            By default two layers of 12, 20 or 32, for one, two or more coordinates.
        points: Sobol points inside the domain; a face has a quarter as many. By default at least
            twice the weights of one network.
        steps: At most this many: 200 by default, or 10,000 with an `optimizer`.
        tolerance: Training ends when the root of the loss is below it.
        optimizer: An optax optimiser, in place of Levenberg-Marquardt, for large networks.
        seed: Decides the first weights and the points.
        progress: Called with `(step, loss)`. Returning True ends the training.
    """
    _check_options(points, steps, seed, tolerance, data_weight, optimizer)
    steps = steps or (200 if optimizer is None else 10_000)
    with jax.enable_x64():
        box = Domain.read(domain, periodic)
        terms = make_terms(
            equations, box, fields, constraints, parameters, data, hidden, activation
        )
        shares = (1.0,) if data is None else (data_weight,) if data_weight else _DATA_WEIGHTS
        rng, history, stopped = np.random.default_rng(seed), [], False
        for attempts_left in (2, 1, 0):
            programs = Programs(terms)
            z, placed = prepare(programs, points, rng)
            if balanced := _balanced(programs, z, placed):
                programs = Programs(terms := _rebound(terms, balanced))
                z, placed = prepare(programs, points, rng)
            unknowns = terms[0].unknowns
            for found, loss in _train(
                programs, z, placed, shares, steps, tolerance, optimizer, rng
            ):
                z = found
                history.append(loss)
                if stopped := progress is not None and progress(len(history), loss) is True:
                    break
            # Fields of a size far from their guesses are trained again, at that size.
            sizes = unknowns.sizes(z, placed[0].x[:256, 0])
            again = attempts_left and not stopped and unknowns.rescaled(sizes)
            if not again:
                break
            terms = _rebound(terms, again)
        residuals = judge(programs, np.asarray(z), placed, rng)
        check_sizes(sizes, programs)
    return Fields(unknowns, np.asarray(z), residuals, np.array(history))


def _check_options(
    points: Any, steps: Any, seed: Any, tolerance: Any, data_weight: Any, optimizer: Any
) -> None:
    for name, value, low in [("points", points, 1), ("steps", steps, 1), ("seed", seed, 0)]:
        if value is not None and not (isinstance(value, int | np.integer) and value >= low):
            raise InputError(f"{name} must be a whole number, {low} or more, not {value!r}.")
    if not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise InputError(f"tolerance must be a number, 0 or more, not {tolerance!r}.")
    if data_weight is not None and not (isinstance(data_weight, int | float) and data_weight > 0):
        raise InputError(f"data_weight must be a number above 0, not {data_weight!r}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise InputError("optimizer must be an optax optimiser, such as optax.adam(1e-3).")


def prepare(
    programs: Programs, count: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, list[Points]]:
    """The first weights, and each term's points.

    Each residual is weighted so that all feel a change of the weights alike. The units of the
    equations and of the coordinates then do not matter.
    """
    unknowns = programs.terms[0].unknowns
    z, largest = unknowns.draw(rng), max(length for _, length in unknowns.blocks)
    count = int(count or max(1 << (2 * largest - 1).bit_length(), 512))
    placed = [term.place(count, rng) for term in programs.terms]
    shapes = jax.eval_shape(programs.residuals, z, placed)
    placed = [p._replace(weight=np.ones(s.shape[1])) for p, s in zip(placed, shapes, strict=True)]
    base = jax.device_get(programs.residuals(z, placed))
    nudged = np.clip(z + 1e-5 * rng.normal(size=(32, len(z))), programs.lower, programs.upper)
    moved = zip(*(jax.device_get(programs.residuals(near, placed)) for near in nudged), strict=True)
    for i, (term, r, near) in enumerate(zip(programs.terms, base, moved, strict=True)):
        if (bad := np.argwhere(~np.isfinite(r + sum(near)))).size:
            x = zip(unknowns.domain.names, placed[i].x[bad[0, 0], 0], strict=True)
            raise InputError(
                f"Residual {bad[0, 1]} of {term.name} is not finite at the start, at "
                f"{', '.join(f'{name} = {value:g}' for name, value in x)}. Give the fields guesses "
                'at which it is, as in {"u": 1.0}, and check the columns that it reads.'
            )
        felt = np.sqrt(np.mean([(a - r) ** 2 for a in near], axis=(0, 1))) / 1e-5
        if not felt.any():
            raise InputError(f"Nothing that {term.name} returns depends on an unknown.")
        weight = 1 / np.where(felt > 0, felt, felt.max()) / np.sqrt(r.size)
        placed[i] = placed[i]._replace(weight=weight)
    return z, jax.device_put(placed)


def _rebound(terms: list[LossTerm], unknowns: Unknowns) -> list[LossTerm]:
    return [LossTerm(term.name, unknowns, term.where, term.function) for term in terms]


def _balanced(programs: Programs, z: np.ndarray, placed: list[Points]) -> Unknowns | None:
    """With other units for the parameters whose guesses are far from the size that matters.

    In too small a unit a parameter would never move, and in too large a one it would take the
    weight of its equation away.
    """
    unknowns = programs.terms[0].unknowns
    parameters = unknowns.parameters
    if not parameters.declared:
        return None
    first, base = len(z) - len(parameters.start), jax.device_get(programs.residuals(z, placed))

    def felt(step: np.ndarray) -> np.ndarray:
        step = np.where(z + step > programs.upper, -step, step)
        near = jax.device_get(programs.residuals(z + step, placed))
        return np.concatenate(
            [np.linalg.norm(a - r, axis=0) for a, r in zip(near, base, strict=True)]
        )

    places = np.arange(len(z))
    nudges = 1e-5 * np.random.default_rng(0).normal(size=(4, len(z))) * (places < first)
    usual, factors = np.mean([felt(nudge) for nudge in nudges], axis=0), np.ones(len(z) - first)
    for i in parameters.declared:
        shares = felt(1e-5 * (places == first + i))[usual > 0] / usual[usual > 0]
        if 0 < (share := shares.max(initial=0)) < _FELT[0] or _FELT[1] < share < np.inf:
            factors[i] = 0.1 / share
    if (factors == 1).all():
        return None
    return dataclasses.replace(unknowns, parameters=parameters.in_units(factors))


def _train(
    programs: Programs,
    z: np.ndarray,
    placed: list[Points],
    shares: Sequence[float],
    steps: int,
    tolerance: float,
    optimizer: Any,
    rng: np.random.Generator,
) -> Iterator[tuple[np.ndarray, float]]:
    """One stage for each weight of the last term. A stage that ends early passes its steps on."""
    for stage, share in enumerate(shares):
        points = [*placed[:-1], placed[-1]._replace(weight=placed[-1].weight * share)]
        if optimizer is None:
            path = marquardt(programs, z, points, rng, held=0 if stage else min(10, steps // 10))
        else:
            path = first_order(programs, z, points, optimizer)
        losses = []
        for found, loss in itertools.islice(path, steps // (len(shares) - stage)):
            z, steps = found, steps - 1
            losses.append(loss)
            yield z, loss
            stalled = optimizer is None and len(losses) > 20 and 0.999 < loss / losses[-20] <= 1
            if loss < tolerance**2 or stalled:
                break
