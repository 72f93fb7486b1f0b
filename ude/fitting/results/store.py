"""A fit as named arrays and plain facts, which safetensors and JSON can hold.

Every stored name is written out here, and lasts: a field that is renamed keeps its old key.
"""

import dataclasses
import warnings
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from ude.core.errors import InputError, UdeWarning
from ude.fitting.distributions import Noise
from ude.fitting.likelihoods import BY_COLUMN, Loss
from ude.fitting.problem.parameter_layout import Layout, make_layout, networks
from ude.fitting.problem.planning import default_y0
from ude.fitting.problem.system import StatePlan, System
from ude.fitting.problem.task import Solver, Task
from ude.fitting.results.covariance import Covariance
from ude.fitting.results.record import MOST_COLUMNS, Fit, Score
from ude.models.network import Scales
from ude.optim.monitor import Progress

FORMAT = 1
_PLAIN = (
    "loss",
    "seed",
    "weight_decay",
    "freedom",
    "notes",
    "engine",
    "reason",
    "method",
    "device",
    "seconds",
    "stopped",
)
_SOLVER = ("dt", "max_steps", "max_events", "engine", "precision")
_SCORE = ("sse", "rmse", "points", "failed")
_POSTERIOR = ("head", "gain", "own")
_SCALES = ("centre", "gain", "output", "active")


def _unknowns(layout: Layout) -> list[list[Any]]:
    return [[slot.name, slot.role, list(slot.shape), slot.per_trajectory] for slot in layout.slots]


def _method_name(method: Any) -> str | None:
    """A diffrax solver cannot be stored, so a reopened fit chooses its own."""
    return method if isinstance(method, str) else None


def dump_score(score: Score | None) -> dict[str, Any] | None:
    if score is None:
        return None
    several = {"columns": score.columns} if 1 < len(score.columns or ()) <= MOST_COLUMNS else {}
    return {name: getattr(score, name) for name in _SCORE} | several


def _restore_score(stored: dict[str, Any]) -> Score:
    return Score(stored["sse"], stored["points"], stored["failed"], stored.get("columns"))


def dump(fit: Fit) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    task, solver = fit.task, fit.task.solver
    arrays: dict[str, Any] = {
        "values": fit.values,
        "unit": task.layout.unit,
        "weight": fit.weight,
        "pool": fit.pool,
        "lowest": fit.lowest,
        "optima": fit.optima,
        "spread": task.spread,
        "atol": solver.atol,
        "loss.spread": task.loss.spread,
        "loss.floor": task.loss.floor,
    }
    for k, network in enumerate(networks(task.layout.system)):
        arrays |= {f"network.{k}.{name}": getattr(network.scales, name) for name in _SCALES}
        if network.coefficients is not None:
            arrays[f"network.{k}.factors"] = network.scales.factors
    if fit.pool_limits is not None:
        arrays["pool_limits"] = fit.pool_limits
    if fit.posterior is not None:
        arrays |= {f"posterior.{name}": getattr(fit.posterior, name) for name in _POSTERIOR}
        arrays["limits"] = fit.limits
    for i, layout in enumerate(fit.optima_layouts):
        for k, network in enumerate(networks(layout.system) if layout else ()):
            arrays[f"optima.{i}.network.{k}.factors"] = network.scales.factors
    for k, each in enumerate(fit.optima_posteriors):
        arrays |= {f"optima.{k}.{name}": getattr(each, name) for name in _POSTERIOR}
    facts = {name: getattr(fit, name) for name in _PLAIN} | {
        "format": FORMAT,
        "plan": dict(vars(task.layout.system.plan)),
        "unknowns": _unknowns(task.layout),
        "linear": [slot.linear for slot in task.layout.slots],
        "has_physics": fit.has_physics,
        "overdispersed": fit.overdispersed,
        "optima_losses": fit.optima_losses,
        "log_likelihood": fit.log_likelihood,
        "observe": task.layout.system.observer is not None,
        "breaks": task.layout.system.breaker is not None,
        "events": bool(jax.tree.leaves(task.layout.system.triggers)),
        "ids": fit.ids,
        "inputs": fit.inputs,
        "args": None if fit.args is None else _dump_args(fit.args, arrays),
        "solver": {
            "method": _method_name(solver.method),
            "rtol": float(solver.rtol),
            **{name: getattr(solver, name) for name in _SOLVER},
        },
        "chosen_solver": [_method_name(fit.chosen_solver[0]), fit.chosen_solver[1]],
        "train": dump_score(fit.train),
        "test": dump_score(fit.test),
        "baselines": {name: dump_score(score) for name, score in fit.baselines.items()},
        "held_out": {name: dump_score(score) for name, score in fit.held_out.items()},
        "history": [list(line) for line in fit.history],
    }
    return {name: np.array(a, order="C") for name, a in arrays.items()}, facts


def _dump_args(args: PyTree, arrays: dict[str, Any]) -> Any:
    """Arrays in dicts, lists and tuples. For any other container, `predict` asks for args again."""
    if isinstance(args, dict) and all(isinstance(key, str) for key in args):
        return {"dict": {key: _dump_args(value, arrays) for key, value in args.items()}}
    if type(args) in (list, tuple):
        return {type(args).__name__: [_dump_args(value, arrays) for value in args]}
    if isinstance(args, np.ndarray):
        name = f"args.{len(arrays)}"
        arrays[name] = args
        return {"array": name}
    return {"none": None} if args is None else {"other": None}


def _restore_args(stored: dict[str, Any], arrays: dict[str, np.ndarray]) -> PyTree:
    ((kind, content),) = stored.items()
    if kind == "dict":
        return {key: _restore_args(value, arrays) for key, value in content.items()}
    if kind in ("list", "tuple"):
        values = [_restore_args(value, arrays) for value in content]
        return values if kind == "list" else tuple(values)
    return arrays[content] if kind == "array" else None if kind == "none" else "not stored"


def _other_terms(layout: Layout, arrays: dict[str, np.ndarray], i: int) -> Layout | None:
    def change(k: int, network: Any) -> Any:
        return eqx.tree_at(
            lambda n: n.scales.factors, network, arrays[f"optima.{i}.network.{k}.factors"]
        )

    return layout.map_networks(change) if f"optima.{i}.network.0.factors" in arrays else None


def _is_none(node: Any) -> bool:
    return node is None


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def restore(
    arrays: dict[str, np.ndarray],
    facts: dict[str, Any],
    model: Any,
    *,
    y0: PyTree = None,
    observe: Any = None,
    breaks: Any = None,
    events: Any = None,
) -> Fit:
    """Give the model, `y0`, `observe`, `breaks` and `events` as they were given to `fit`."""
    if facts.get("format") != FORMAT:
        raise InputError(f"This fit has format {facts.get('format')}. Upgrade ude to open it.")
    plan = StatePlan(**{name: _tuples(value) for name, value in facts["plan"].items()})
    plan = dataclasses.replace(plan, noise=tuple(map(Noise._make, plan.noise)))

    def rescale(k: int, network: Any) -> Any:
        if f"network.{k}.centre" not in arrays:
            return network
        factors = arrays.get(f"network.{k}.factors")
        scales = Scales(
            **{name: arrays[f"network.{k}.{name}"] for name in _SCALES}, factors=factors
        )
        coefficients = None if factors is None else np.zeros(network.sizes[-1])
        parts = scales, coefficients
        return eqx.tree_at(lambda n: (n.scales, n.coefficients), network, parts, is_leaf=_is_none)

    system = System(model, default_y0(y0), observe, breaks, plan, events)
    with warnings.catch_warnings(action="ignore", category=UdeWarning):
        layout = make_layout(Layout(system, np.zeros(0), ()).map_networks(rescale).system)
    if _unknowns(layout) != facts["unknowns"] or len(system.y0) != len(plan.shapes):
        stored, given = (
            [(u[0], *u[2]) for u in us] for us in (facts["unknowns"], _unknowns(layout))
        )
        raise InputError(
            f"This is not the model that was fitted. Its unknowns are {given}, and the fitted "
            f"ones were {stored}. Give the same model and y0 as to fit."
        )
    for name, given in (("observe", observe), ("breaks", breaks), ("events", events or None)):
        if facts[name] != (given is not None):
            raise InputError(
                f"This fit was made with{'' if facts[name] else 'out'} {name}=. Do the same here."
            )

    # In format 1 a pooled value of either sign may have had the coordinate of any other.
    linear = facts.get("linear") or [slot.linear and not slot.pool for slot in layout.slots]
    slots = (dataclasses.replace(s, linear=x) for s, x in zip(layout.slots, linear, strict=True))
    layout = Layout(layout.system, arrays["unit"], tuple(slots))
    kind: Any = {"custom": "scaled", BY_COLUMN: "gaussian"}.get(facts["loss"], facts["loss"])
    solver = {name: facts["solver"][name] for name in ("method", *_SOLVER)}
    solver |= {"rtol": np.array(facts["solver"]["rtol"]), "atol": arrays["atol"]}
    loss = Loss(kind, arrays["loss.spread"], arrays["loss.floor"], noise=plan.noise)
    parts = [arrays.get(f"posterior.{name}") for name in _POSTERIOR]
    args = facts["args"] and _restore_args(facts["args"], arrays)
    whole = all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(args))
    return Fit(
        task=Task(layout, (), loss, Solver(**solver), arrays["spread"], len(facts["ids"])),
        values=arrays["values"],
        weight=arrays["weight"],
        pool=np.diag(pool) if (pool := arrays["pool"]).ndim == 1 else pool,
        lowest=arrays.get("lowest", np.full(len(plan.columns), -np.inf)),
        pool_limits=arrays.get("pool_limits"),
        optima=arrays.get("optima", np.zeros((0, 0))),
        optima_posteriors=[
            Covariance._make(arrays[f"optima.{k}.{name}"] for name in _POSTERIOR)
            for k in range(len(arrays.get("optima", ())))
            if f"optima.{k}.head" in arrays
        ],
        has_physics=facts.get("has_physics", True),
        optima_layouts=[
            _other_terms(layout, arrays, i) for i in range(len(arrays.get("optima", ())))
        ],
        overdispersed=facts.get("overdispersed", []),
        optima_losses=facts.get("optima_losses", []),
        log_likelihood=facts.get("log_likelihood"),
        ids=tuple(facts["ids"]),
        inputs=tuple(facts["inputs"]),
        args=args if whole else "not stored",
        posterior=None if parts[0] is None else Covariance._make(parts),
        limits=arrays.get("limits"),
        chosen_solver=tuple(facts["chosen_solver"]),
        train=_restore_score(facts["train"]),
        test=facts["test"] and _restore_score(facts["test"]),
        baselines={name: _restore_score(score) for name, score in facts["baselines"].items()},
        held_out={name: _restore_score(score) for name, score in facts["held_out"].items()},
        history=[Progress(*line) for line in facts["history"]],
        **{name: facts[name] for name in _PLAIN},
    )
