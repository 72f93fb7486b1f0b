"""Assemble the whole source of one kernel: constants, tableau, headers and the model."""

import functools
from importlib import resources

import jaxlib.version
import numpy as np

from ude.core import control, delays, stiffness
from ude.core.problem import SLIDES, STIFF
from ude.core.solution import Status
from ude.core.tableaus import tableau
from ude.kernel import geometry
from ude.kernel.emit import Emitter, literal
from ude.kernel.program import Program, Variant, guards_in_thread
from ude.kernel.sparse import LuPattern
from ude.kernel.survey import ModelSurvey, survey
from ude.kernel.tabulate import Tabulator
from ude.kernel.target import Target
from ude.switching import instants

_MOST_UNROLLED = 400  # instructions in one thread's evaluation, for each stage to get its own copy


@functools.cache
def header(name: str) -> str:
    return (resources.files("ude.kernel") / "native" / name).read_text(encoding="utf-8")


def handler_source() -> str:
    parts = ("system.h", "launch.h", "pool.h", "signals.h", "handler.h")
    return "\n".join([f"// jaxlib {jaxlib.version.__version__}", *map(header, parts)])


def kernel_source(variant: Variant, method: str, target: Target) -> str:
    family, order, tables, interpolates = tableau(method)
    program = Program(variant, family == "rosenbrock", target)
    emitter = Tabulator(program) if target.tabulated else Emitter(program, target)
    hybrid = variant.hybrid
    field, device = hybrid.field, "cuda" if target.cuda else "cpu"
    backward, switched = variant.role == "cotangent", hybrid.count > 0
    model = ModelSurvey(work=len(program.graph.nodes))
    if not target.tabulated:
        model = survey(field, target.arrays)
    scratch = geometry.needs(variant, method, target)
    # CUDA inlines the model into each unrolled stage, and matrix products are slow to compile.
    small = not target.cuda or (model.work <= _MOST_UNROLLED * target.lanes and model.products <= 1)
    small &= not target.exchange
    entries = geometry.states_in_thread(field.size, target)
    few = entries <= (8 if variant.role == "tangent" else 16)
    few_guards = guards_in_thread(variant, target) <= (16 if target.cuda else 2)
    macros = {
        "DOUBLE": field.dtype == np.float64,
        "TANGENT": variant.role == "tangent",
        "BACKWARD": backward,
        "PROBED": backward and variant.has_tangent,
        "FOLDED": variant.fold.size if variant.fold else 0,
        "SLOPES": variant.slopes,
        "SPREAD": target.spread,
        "FIELD": target.on_grid,
        "SPARSE": target.sparse,
        "TABULATED": target.tabulated,
        "NARROW": target.narrow,
        "SWITCHED": switched,
        "DELAYED": field.lags > 0,
        "CONSTRAINED": bool(field.mass),
        "PROJECTS": "consistent" in program.functions,
        "MOVES": hybrid.moves,
        "WATCHES": method == "tsit5" and not variant.fixed,
        "MATRIX_SCRATCH": scratch.matrices,
        "STAGE_SCRATCH": family == "explicit" and scratch.matrices > 0,
        "STAGES_SHARED": scratch.stages > 0,
        "UNROLL_STATES": few,
        "UNROLL_STAGES": small and few and not hybrid.slots,
        "STAGES_IN_REGISTERS": target.exchange > 0 and entries <= geometry.MOST_STATES_IN_REGISTERS,
        "EXCHANGES": target.exchange > 0,
        "EXCHANGE_SCRATCH": geometry.exchange_scratch(target, field.dtype.itemsize) > 0,
        "UNROLL_MATRIX": field.size <= 6,
        "UNROLL_GUARDS": few_guards,
        "UNROLL_SAMPLES": target.cuda and few_guards and model.work <= 100 and not hybrid.slots,
    }
    integers = {
        "G": target.lanes,
        "TEAM": target.team,
        "RESIDENT": target.resident if backward or target.exchange else 1,
        "TILED": target.tiled,
        "EXCHANGE": target.exchange,
        "MODEL_SCRATCH": scratch.model,
        "FIXED": variant.fixed,
        "FOLLOWS": variant.follows,
        "HAS_STOPS": variant.has_stops,
        "EVENTS": len(hybrid.events),
        "SWITCHES": hybrid.switches,
        "LAYERED": hybrid.layered,
        "GUIDES": hybrid.guides,
        "NS": field.size,
        "COPIES": 1 + variant.has_tangent,
        "ROW": program.row_size,
        "ROW_VALUES": field.inputs[2].shape[0],
        "ROW_GIVEN": field.inputs[2].shape[0] - field.lags * delays.piece_size(field.size),
        "LAGS": field.lags,
        "DEGREE": delays.DEGREE,
        "ENTRY_SIZE": scratch.entry,
        "NOISY_CELLS": variant.noisy,
        "S": len(tables["A"]),
        "ERROR_ORDER": order,
        "DENSE_ORDER": len(tables["DENSE"]),
        "INTERPOLATES": interpolates,
        "SHARED_GRADIENT": variant.gradients.size("shared"),
        "OWN_GRADIENT": variant.gradients.size("own"),
        "RECORD_SIZE": scratch.record,
        "CHECKPOINT_SIZE": scratch.checkpoint,
        "REFILL_COST": 1 if model.work > 100 else 3,
        **{status.name: status.value for status in Status},
        **{"STIFF": STIFF, "SLIDES": SLIDES},
        **_constants(geometry, "RADIX SHORTEST_TAPE"),
        **_constants(stiffness, "EVIDENCE TIMES_SPENT"),
        "STEPS_LEFT": variant.steps_left,
        **_constants(control, "BRIEF NOISY ROUNDINGS PATIENCE SHORTER SAMPLES DUE RESTED"),
        **_constants(instants, "PENDING HALTS NEEDS_SLOT UNDEFINED"),
    }
    reals = {
        "PINNED": stiffness.PINNED,
        "UNIT_ATOL": control.default_tolerances(field.dtype)[1],
        **_constants(control, "AHEAD STEEP CRAWL"),
    }
    sizes, functions = emitter.texts()
    factors = ["sparse_lu.h" if target.sparse else "lu.h"] * (family == "rosenbrock")
    stepping = ["tape.h", *factors, f"{family}.h", "accuracy.h"]
    stepping += ["roots.h", "stepper.h", "switches.h"] if switched else ["stepper.h"]
    return "\n".join(
        [
            *[header("system.h")] * (not target.cuda),
            *(f"#define {name} {int(value)}" for name, value in macros.items()),
            *(f"constexpr int {name} = {int(value)};" for name, value in integers.items()),
            *map(
                header, ("launch.h", f"lanes_{device}.h", "math.h", f"math_{device}.h", "random.h")
            ),
            *[header("pairs_cpu.h")] * target.paired,
            *map(
                header, (f"wide_{'spread' if target.spread else device}.h", "states.h", "matrix.h")
            ),
            *[header("exchange_cuda.h")] * (target.exchange > 0),
            *[header("tiles_cuda.h")] * target.tiled,
            *(f"constexpr real {name} = {literal(value)};" for name, value in reals.items()),
            *(_table(name, values) for name, values in tables.items()),
            *[_table("MASS", np.array(field.mass))] * bool(field.mass),
            *_pattern(program.pattern),
            sizes,
            *map(header, ("model.h", *["history.h"] * (field.lags > 0))),
            functions,
            *map(header, (*stepping, *["reverse.h"] * backward, f"entry_{device}.h")),
            *["}"] * target.paired,
        ]
    )


def _constants(module: object, names: str) -> dict[str, float]:
    return {name: getattr(module, name) for name in names.split()}


def _pattern(pattern: LuPattern | None) -> list[str]:
    """Each table ends in a spare entry, since C++ has no empty arrays."""
    tables = pattern._asdict().items() if pattern else ()
    return [f"TABLE int LU_{k.upper()}[] = {{{','.join(map(str, [*v, 0]))}}};" for k, v in tables]


def _table(name: str, values: np.ndarray) -> str:
    sizes = "".join(f"[{n}]" for n in values.shape)
    return f"TABLEAU real {name}{sizes} = {{{', '.join(literal(float(v)) for v in values.flat)}}};"
