"""Lines a model's states up with the data's columns, and says what does not fit."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ude.core.delays import has_delay
from ude.core.errors import InputError, UdeWarning
from ude.core.forcing import SelfTimed
from ude.data.dataset import Dataset
from ude.fitting.distributions import DISTRIBUTIONS, Noise
from ude.fitting.likelihoods import likelihood_of, spread_of
from ude.fitting.problem.system import StatePlan, System, is_entry, ravel, with_regressors
from ude.models.equations import Equations
from ude.models.observations import Observation
from ude.models.parameters import is_parameter, unwrap
from ude.solving.constraints import read_mass


def trajectory_args(args: PyTree, data: Dataset) -> PyTree:
    """The model's `args` with one leading row for each trajectory."""
    if args is None:
        return dict(data.covariates) or None

    def rows(leaf: Any) -> np.ndarray:
        if is_parameter(leaf):
            raise InputError("args stay fixed in a fit. Put the Parameter in the model.")
        array = np.asarray(leaf)
        if array.dtype.kind not in "biuf":
            raise InputError(f"args must hold numbers, not {leaf!r}. Put that in the model.")
        if data.single or array.ndim == 0:
            return np.broadcast_to(array, (len(data), *array.shape))
        if len(array) != len(data):
            raise InputError(
                f"args holds an array of shape {array.shape}, but needs one row for each of "
                f"{len(data)} trajectories. Values that all share belong in the model."
            )
        return array

    return jax.tree.map(rows, args, is_leaf=is_parameter)


def default_y0(y0: PyTree) -> PyTree:
    return "data" if y0 is None else y0


def make_system(
    model: Any,
    data: Dataset,
    args: PyTree,
    loss: Any,
    *,
    y0: PyTree = None,
    observe: Any = None,
    states: Sequence[str] | None = None,
    breaks: Any = None,
    events: Any = None,
    mass: Any = None,
) -> System:
    if not callable(model):
        raise InputError("The model must be callable as model(t, y, args).")
    if isinstance(model, Equations) and model.system.triggers and events is None:
        message = (
            "This model has events, and `fit` follows only the events= that it is given. Give "
            "those, or fit its config with ude.train."
        )
        warnings.warn(message, UdeWarning, stacklevel=2)
    y0 = default_y0(y0)
    plain = jax.tree.map(lambda a: jnp.asarray(a[0]), args)
    signals = {name: jnp.asarray(each[0].values)[0] for name, each in data.inputs.items()}
    third, t = (plain, signals) if signals else plain, jnp.asarray(data.t0[0])
    beside = with_regressors(plain, {name: jnp.ones(()) for name in data.regressors})
    seen = (beside, signals) if signals else beside

    def system(plan: StatePlan) -> System:
        guesses = list(map(_first_spread, plan.noise, np.concatenate(data.ys).T))
        return System(model, y0, observe, breaks, plan, events, guesses)

    def probe(plan: StatePlan) -> System:
        return jax.tree.map(
            lambda a: jnp.asarray(a) if isinstance(a, np.ndarray) else a, unwrap(system(plan))
        )

    plan = StatePlan((), data.columns, (), False, (), ())
    blank = probe(plan)
    whole = (len(states or data.columns),) if isinstance(y0, str) else ()
    shapes = []
    for entry in blank.y0:
        if isinstance(entry, str) and entry != "data":
            raise InputError(f'y0 holds "{entry}". The only word that it takes is "data".')
        shapes.append(whole if isinstance(entry, str) else jnp.shape(blank.evaluate(entry, plain)))
    table = isinstance(y0, np.ndarray | jax.Array) and y0.ndim >= 2
    listed = table and not data.single and shapes[0][0] == len(data)
    shapes = [shapes[0][1:]] if listed else shapes
    stacked = (listed and len(shapes[0]) == 1) or isinstance(y0, str)
    plan = dataclasses.replace(plan, shapes=tuple(shapes), stacked=stacked, listed=listed)
    n = sum(map(math.prod, shapes))
    if isinstance(y0, list | tuple) and not any(shapes):
        # A list or tuple of numbers is a vector. A named tuple keeps its fields.
        plan = dataclasses.replace(plan, stacked=not hasattr(y0, "_fields"))
    plan = dataclasses.replace(plan, states=_names(states, y0, plan, n, observe is None))
    if observe is None:
        direct = _by_name_or_order(plan, named=states is not None or isinstance(y0, dict))
        if not set(plan.columns) <= set(plan.states):
            _check_order(y0, "the data's columns are matched to it in order", "name the columns")
    else:
        direct = _observed_as_they_are(probe(plan), t, seen, data)
    plan = dataclasses.replace(plan, direct=direct)
    found = jax.eval_shape(lambda y: probe(plan).observations(t, y, seen), jnp.ones(n))
    each = [one for one in found for _ in range(math.prod(one.value.shape))]
    totals = tuple(c for c, one in enumerate(each) if one.is_total)
    direct = tuple(None if c in totals else state for c, state in enumerate(direct))
    plan = dataclasses.replace(plan, direct=direct, totals=totals, noise=_noise(each, data, loss))
    plan = dataclasses.replace(plan, regressors=_regressors(probe(plan), t, plain, signals, data))
    words = [
        isinstance(e, str)
        for e, s in zip(blank.y0, shapes, strict=True)
        for _ in range(math.prod(s))
    ]
    sources = tuple(_source(plan, i) if word else None for i, word in enumerate(words))
    plan = dataclasses.replace(plan, from_data=sources)
    try:
        rates = jax.make_jaxpr(lambda y: probe(plan).rate(t, y, third))(jnp.ones(n))
    except (TypeError, ValueError, IndexError) as error:
        if isinstance(error, InputError):
            raise
        fix = "If its state is not the data's columns, give y0= and observe=."
        if "Parameter" in str(error):
            fix = "A ude.Parameter is estimated only as a field of an Equinox module, or in y0."
        raise InputError(
            f"The model could not be called on a state of {n} values "
            f"({', '.join(plan.states[:12])}): {error}\n{fix}"
        ) from error
    if has_delay(jax.make_jaxpr(lambda y: probe(plan).observe(t, y, seen))(jnp.ones(n))):
        raise InputError(
            "observe cannot take a delay. Give the delayed value a state of its own, by a "
            "constraint: a zero in mass=, and the rate z - ude.delay(x, tau)."
        )
    if (delayed := has_delay(rates)) and data.resets:
        raise InputError("A model with a delay cannot follow a table's resets or steady states.")
    mass = model.mass() if mass is None and isinstance(model, SelfTimed) else mass
    rows = () if mass is None else read_mass(mass, n)
    return system(dataclasses.replace(plan, mass=rows, delayed=delayed))


def _regressors(
    system: System, t: Any, args: PyTree, signals: dict[str, Any], data: Dataset
) -> tuple[tuple[str, int], ...]:
    """Finds the columns that need each, by leaving it empty."""
    if not (names := list(data.regressors)):
        return ()

    def is_empty(values: Any) -> Any:
        beside = with_regressors(args, dict(zip(names, values, strict=True)))
        point = t, jnp.full(len(system.plan.states), 0.5), (beside, signals) if signals else beside
        noise = system.noise(*point).sum(axis=1) if system.plan.noise else 0.0
        return jnp.isnan(system.observe(*point) + noise)

    tries = np.where(np.eye(len(names) + 1, len(names), -1), np.nan, 1.0)
    empty = np.asarray(jax.jit(jax.vmap(is_empty))(tries))
    needs = ([*np.flatnonzero(each & ~empty[0]).tolist()] or [-1] for each in empty[1:])
    return tuple((name, c) for name, each in zip(names, needs, strict=True) for c in each)


def _noise(each: list[Observation], data: Dataset, loss: Any) -> tuple[Noise, ...]:
    """A column that names no distribution has the loss's, with a noise level of its own."""
    if all(one.is_plain for one in each) and not data.censored:
        return ()
    likelihood, found = likelihood_of(loss), []
    if callable(loss) or likelihood.stepwise:
        raise InputError(
            "Censored cells and a column's distribution cannot go with a loss of your own, nor "
            'with "transitions". Leave out the loss, or those.'
        )
    for one in each:
        usual = likelihood.distribution or "student_t"
        name = one.distribution or ("normal" if one.sd is not None and likelihood.counts else usual)
        family = DISTRIBUTIONS[name]
        unknown = family.spread is not None and getattr(one, family.spread) is None
        found.append(Noise(name, unknown, one.lower_limit, one.upper_limit))
    return tuple(found)


def _first_spread(noise: Noise, ys: np.ndarray) -> float:
    family = noise.family
    return 10.0 if family.counts else 0.2 * (family.positive or spread_of(ys[np.isfinite(ys)]))


def _names(
    states: Sequence[str] | None, y0: PyTree, plan: StatePlan, n: int, as_columns: bool
) -> tuple[str, ...]:
    if states is not None:
        if len(states) != n or len(set(states)) != n:
            raise InputError(f"y0 holds {n} values, so states needs {n} different names.")
        if not isinstance(y0, dict) or set(states) != set(y0):
            _check_order(y0, "states names its entries in order", "leave states out")
            return tuple(states)
    if not isinstance(y0, dict):
        same = as_columns and n == len(plan.columns)
        return plan.columns if same else tuple(f"y[{i}]" for i in range(n))
    names = []
    entries = jax.tree.leaves_with_path(y0, is_leaf=is_entry)
    for (path, _), shape in zip(entries, plan.shapes, strict=True):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        names += [f"{name}[{i}]" for i in range(math.prod(shape))] if shape else [name]
    return tuple(names)


def _check_order(y0: PyTree, use: str, fix: str) -> None:
    """JAX sorts a dict's keys, which is not the order that its writer has in mind."""
    for node in jax.tree.leaves(y0, is_leaf=lambda x: type(x) is dict or is_entry(x)):
        if type(node) is dict:
            if list(node) != sorted(node):
                raise InputError(
                    f"y0 has the keys {list(node)}, which JAX sorts, and {use}. Write them in "
                    f"sorted order, or {fix}."
                )
            _check_order(list(node.values()), use, fix)


def _by_name_or_order(plan: StatePlan, named: bool) -> tuple[int, ...]:
    known = [column in plan.states for column in plan.columns]
    if all(known):
        return tuple(plan.states.index(column) for column in plan.columns)
    if len(plan.states) != len(plan.columns) or (named and any(known)):
        raise InputError(
            f"The data's columns ({', '.join(plan.columns[:12])}) are not the model's states "
            f"({', '.join(plan.states[:12])}). Give observe(t, y, args), which returns the columns."
        )
    return tuple(range(len(plan.states)))


def _observed_as_they_are(
    system: System, t: Any, args: PyTree, data: Dataset
) -> tuple[int | None, ...]:
    """Finds the columns that copy a state, by trying states of each column's own size."""
    n = len(system.plan.states)
    sizes = [np.median(v[np.isfinite(v)]) if np.isfinite(v).any() else 1.0 for v in data.first.T]
    tries = np.outer([size or 1.0 for size in sizes], np.linspace(0.53, 0.91, n))
    seen = np.asarray(jax.jit(jax.vmap(lambda y: ravel(system.observe(t, y, args))))(tries))
    own = [np.flatnonzero(np.isclose(seen[c, c], y, 1e-6, 0)) for c, y in enumerate(tries)]
    return tuple(int(found[0]) if len(found) == 1 else None for found in own)


def _source(plan: StatePlan, state: int) -> int:
    name = plan.states[state]
    if state in plan.direct:
        return plan.direct.index(state)
    if name in plan.columns:
        return plan.columns.index(name)
    raise InputError(
        f'The state "{name}" starts from the data, but no column observes it. Give it a number '
        "or a guess to estimate."
    )
