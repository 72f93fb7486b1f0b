"""Choose the engine and the method, and say why."""

import warnings
from typing import Any

import jax.core
from jaxtyping import PyTree

from ude.core import tableaus
from ude.core.errors import InputError, UdeWarning
from ude.core.problem import Field, Plan, Trigger
from ude.kernel import runtime
from ude.kernel.survey import MOST_STATES, MOST_STIFF_STATES, survey
from ude.kernel.target import is_on_grid
from ude.solving.options import choose
from ude.switching.hybrid import hybrid_of

# Above this many multiply-adds in wide matrices, one matrix product for a whole ensemble is faster
# than a kernel's threads. These are the crossings that `benchmark.py F` shows; on a CPU it lies
# near 80,000 for Ice Lake and near 200,000 for Zen 4.
_MOST_MATRIX_WORK = {"cpu": 100_000, "gpu": 300_000}
_MOST_DENSE_STATES = 2048  # For a stiff method. Each trajectory's Jacobian then takes 32 MB.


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
    """The plan, and the reason for its engine."""
    engine = choose("engine", engine, ("auto", "fused", "diffrax"))
    method = _read_method(method, fixed)
    platform = platform_of(y0)
    on_grid = engine != "diffrax" and _is_smooth_field(field, events, method, fixed, platform)
    engine, reason = _choose_engine(field, events, engine, method, platform, on_grid)
    large = MOST_STATES < field.size <= _MOST_DENSE_STATES
    stiff = "kvaerno5" if engine == "diffrax" or large else "rodas5p"
    if method is None:
        switches = not fixed and (stiff == "kvaerno5" or field.size <= MOST_STIFF_STATES)
        methods = ("tsit5", stiff) if switches else ("tsit5",)
    elif method == "rodas5p" and engine == "diffrax":
        methods, reason = (stiff,), f"{reason}; diffrax has no rodas5p, so {stiff} stands in"
    else:
        methods = (method,)
    return Plan(field, engine, methods, fixed, max_steps, events=events), reason


def _read_method(method: Any, fixed: bool) -> Any:
    names = (*tableaus.METHODS, "kvaerno5")
    if method is None or isinstance(method, str):
        return method and choose("method", method, names)
    import diffrax

    if not isinstance(method, diffrax.AbstractSolver):
        raise InputError(
            f"method={method!r} is neither a name ({', '.join(names)}) nor a diffrax solver, "
            "such as diffrax.Dopri5()."
        )
    if not fixed and not isinstance(method, diffrax.AbstractAdaptiveSolver):
        raise InputError(f"{type(method).__name__} has no error estimate. Give a step size, dt=.")
    return method


def _is_smooth_field(
    field: Field, events: tuple[Trigger, ...], method: Any, fixed: bool, platform: str
) -> bool:
    """Whether every kernel of this solve would keep the state as one vector."""
    if events or method == "rodas5p" or not is_on_grid(field, platform == "gpu"):
        return False
    return not hybrid_of(Plan(field, "fused", (), fixed, 0, differentiated=True)).count


def _choose_engine(
    field: Field,
    events: tuple[Trigger, ...],
    engine: str,
    method: Any,
    platform: str,
    on_grid: bool,
) -> tuple[str, str]:
    if engine == "diffrax":
        return engine, "it was asked for"
    theirs = method is not None and method not in list(tableaus.METHODS)
    if theirs:
        obstacle = f"the method {method_name(method)} is diffrax's"
    elif method == "rodas5p" and field.size > MOST_STIFF_STATES:
        obstacle = f"rodas5p takes at most {MOST_STIFF_STATES} states, and there are {field.size}"
    else:
        fields = [field, *(part for e in events for part in (e.condition, e.reset) if part)]
        obstacle = next(filter(None, (survey(each, on_grid).obstacle for each in fields)), None)
        obstacle = obstacle or runtime.obstacle(platform)
    if obstacle and engine == "fused":
        raise InputError(f'This solve cannot be fused: {obstacle}. Use engine="auto" or "diffrax".')
    if obstacle:
        if not theirs:
            message = f"Using the slower diffrax engine: {obstacle}."
            warnings.warn(message, UdeWarning, stacklevel=5)
        return "diffrax", obstacle
    if engine == "fused":
        return engine, "it was asked for"
    if survey(field, on_grid).matrix_work > _MOST_MATRIX_WORK[platform]:
        return "diffrax", "the network is so wide that matrix products over the ensemble are faster"
    return "fused", "every operation of the model has a fused form"


def platform_of(y0: PyTree) -> str:
    """Where JAX will run the solve."""
    for leaf in jax.tree.leaves(y0):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return next(iter(leaf.devices())).platform
    device = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
    platform = getattr(device, "platform", device) or jax.default_backend()
    return "gpu" if platform == "cuda" else platform
