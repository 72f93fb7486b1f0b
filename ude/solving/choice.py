"""Choose the engine and the method, and say why."""

import dataclasses
import warnings
from typing import Any

import jax.core
from jaxtyping import PyTree

from ude.core import tableaus
from ude.core.errors import InputError, UdeWarning
from ude.core.platform import default_platform
from ude.core.problem import Field, Plan, Trigger
from ude.kernel import runtime, target
from ude.kernel.arrays import Arrays
from ude.kernel.survey import survey
from ude.kernel.target import MOST_DENSE_STATES, is_sparse
from ude.solving.options import choose
from ude.switching.hybrid import hybrid_of

# Above this many weights in wide matrices, one matrix product for a whole ensemble is faster than
# a kernel's threads. These are the crossings that `benchmark.py F` shows; on a CPU it lies
# near 80,000 for Ice Lake and near 200,000 for Zen 4.
_MOST_WEIGHTS = {"cpu": 100_000, "gpu": 300_000}
_MOST_KVAERNO_STATES = 2048  # Each trajectory's Jacobian then takes 32 MB.


def method_name(method: Any) -> str:
    return method if isinstance(method, str) else type(method).__name__.lower()


def make_plan(
    field: Field,
    engine: str,
    method: Any,
    fixed: bool,
    max_steps: int,
    y0: PyTree,
    events: tuple[Trigger, ...] = (),
) -> tuple[Plan, str]:
    """The plan, and the reason for its engine. `method` is from `read_method`."""
    engine = choose("engine", engine, ("auto", "fused", "diffrax"))
    method = _suited(method, field)
    engine, reason = _choose_engine(field, events, engine, method, fixed, platform_of(y0))
    methods = (method,) if method else ("tsit5", *(() if fixed else _stiff_methods(field, engine)))
    return Plan(field, engine, methods, fixed, max_steps, events=events), reason


def replanned(plan: Plan, field: Field) -> Plan:
    """The same solve of another model, on the diffrax engine if the first was or if it must be."""
    engine, method = ("auto" if plan.engine == "fused" else "diffrax"), plan.methods[0]
    named = method if len(plan.methods) == 1 else None
    new, _ = make_plan(field, engine, named, plan.fixed, plan.max_steps, None)
    return dataclasses.replace(plan, field=field, engine=new.engine, methods=new.methods)


def _suited(method: Any, field: Field) -> Any:
    if field.mass and method not in (None, "rodas5p"):
        raise InputError(f'{method_name(method)} cannot keep to constraints. Use method="rodas5p".')
    if field.lags and method == "dopri8":
        raise InputError('dopri8 has no interpolant that is fit for a delay. Use "tsit5".')
    return "rodas5p" if field.mass else method


def read_method(method: Any, fixed: bool) -> Any:
    """A name, where there is one for it."""
    names = (*tableaus.METHODS, "kvaerno5")
    if method is None:
        return None
    if isinstance(method, str):
        method = choose("method", method, names)
        adaptive = method == "kvaerno5" or tableaus.tableau(method).is_adaptive
    else:
        import diffrax

        if not isinstance(method, diffrax.AbstractSolver):
            raise InputError(
                f"method={method!r} is neither a name ({', '.join(names)}) nor a diffrax solver, "
                "such as diffrax.Dopri5()."
            )
        _check_terms(method)
        adaptive = isinstance(method, diffrax.AbstractAdaptiveSolver)
        if method_name(method) in tableaus.METHODS and type(method).__module__.startswith(
            "diffrax"
        ):
            method = method_name(method)
    if not (fixed or adaptive):
        raise InputError(f"{method_name(method)} has no error estimate. Give a step size, dt=.")
    return method


def _check_terms(solver: Any) -> None:
    import diffrax

    imex = isinstance(getattr(solver, "tableau", None), diffrax.MultiButcherTableau)
    if imex or solver.term_structure in (diffrax.AbstractTerm, diffrax.ODETerm):
        return
    need, fix = "a drift and a noise term", 'Give noise=, with method="sra1", "heun" or "euler".'
    if isinstance(solver.term_structure, tuple):
        need = "one term for the positions and one for the momenta"
        fix = 'To keep the energy, use method="dopri8" with a tight rtol.'
    raise InputError(f"{type(solver).__name__} needs {need}, but a model is one term. {fix}")


def _stiff_methods(field: Field, engine: str) -> tuple[str, ...]:
    """The one that takes over from the explicit method, if any does."""
    if engine == "diffrax":
        return ("kvaerno5",)
    if field.size <= MOST_DENSE_STATES or is_sparse(field, False):
        return ("rodas5p",)
    return ("kvaerno5",) if field.size <= _MOST_KVAERNO_STATES and not field.lags else ()


def _choose_engine(
    field: Field,
    events: tuple[Trigger, ...],
    engine: str,
    method: Any,
    fixed: bool,
    platform: str,
) -> tuple[str, str]:
    if engine == "diffrax" and not field.lags:
        return engine, "it was asked for"
    plan, cuda = Plan(field, "fused", (), fixed, 0, differentiated=True), platform == "gpu"
    smooth = not (events or hybrid_of(plan).count or field.lags)
    theirs = method is not None and not tableaus.has_tableau(method)
    if theirs:
        obstacle = f"the method {method_name(method)} is diffrax's"
    else:
        parts = [part for event in events for part in (event.condition, event.reset) if part]
        obstacle = target.obstacle(field, cuda, method == "rodas5p", smooth)
        obstacle = obstacle or next(
            filter(None, (survey(each, Arrays).obstacle for each in parts)), None
        )
        obstacle = obstacle or runtime.obstacle(platform)
    if field.lags and (obstacle or engine == "diffrax"):
        raise InputError(
            f"A delay needs the fused engine, but {obstacle or 'diffrax was asked for'}."
        )
    if obstacle and engine == "fused":
        raise InputError(f'This solve cannot be fused: {obstacle}. Use engine="auto" or "diffrax".')
    if obstacle:
        if not theirs:
            message = f"Using the slower diffrax engine: {obstacle}."
            warnings.warn(message, UdeWarning, stacklevel=5)
        return "diffrax", obstacle
    if engine == "fused":
        return engine, "it was asked for"
    weights = target.matrix_weights(field, cuda, smooth)
    if weights > _MOST_WEIGHTS[platform] and not field.lags:
        return "diffrax", f"with {weights:,} weights, matrix products over the ensemble are faster"
    return "fused", "every operation of the model has a fused form"


def platform_of(y0: PyTree) -> str:
    """Where JAX will run the solve."""
    for leaf in jax.tree.leaves(y0):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return next(iter(leaf.devices())).platform
    return default_platform()
