"""Assemble the whole source of one kernel: constants, tableau, headers and the model."""

import functools
from importlib import resources

import numpy as np

from ude.core import rest, stiffness
from ude.core.problem import STIFF
from ude.core.solution import Status
from ude.core.tableaus import tableau
from ude.kernel.emit import Emitter, Target, literal
from ude.kernel.geometry import RADIX, SHORTEST_TAPE, checkpoint_size, record_size
from ude.kernel.program import Program, Variant
from ude.kernel.survey import survey

_MOST_UNROLLED = 400  # instructions in one thread's evaluation, for each stage to get its own copy


@functools.cache
def header(name: str) -> str:
    return (resources.files("ude.kernel") / "native" / name).read_text(encoding="utf-8")


def kernel_source(variant: Variant, method: str, target: Target) -> str:
    family, order, tables = tableau(method)
    program = Program(variant, family == "rosenbrock")
    emitter = Emitter(program, target)
    field, device = variant.field, "cuda" if target.cuda else "cpu"
    backward = variant.role == "cotangent"
    model = survey(field)
    # CUDA inlines the model into each unrolled stage, and matrix products are slow to compile.
    small = not target.cuda or (model.work <= _MOST_UNROLLED * target.lanes and model.products <= 1)
    macros = {
        "DOUBLE": int(field.dtype == np.float64),
        "TANGENT": int(variant.role == "tangent"),
        "BACKWARD": int(backward),
        "FOLDED": variant.fold.size if variant.fold else 0,
        "SPREAD": int(target.spread),
        "DENSE_ORDER": len(tables.get("DENSE", ())),
        "WATCHES": int(method == "tsit5" and variant.role == "solve" and not variant.fixed),
        "MINDS_REST": int(family == "explicit" and not variant.fixed and not variant.fold),
        "UNROLL_STATES": int(program.state_size <= 16),
        "UNROLL_STAGES": int(small and program.state_size <= 16),
        "UNROLL_MATRIX": int(field.size <= 6),
    }
    integers = {
        "G": target.lanes,
        "FIXED": int(variant.fixed),
        "HAS_STOPS": int(variant.has_stops),
        "D": program.state_size,
        "DC": field.size,
        "ROW": program.row_size,
        "MEMO": emitter.memo_size,
        "S": len(tables["A"]),
        "ERROR_ORDER": order,
        "SHARED_GRADIENT": variant.gradients.size("shared"),
        "OWN_GRADIENT": variant.gradients.size("own"),
        "RECORD_SIZE": record_size(field.size, (method,)),
        "CHECKPOINT_SIZE": checkpoint_size(field.size),
        "RADIX": RADIX,
        "SHORTEST_TAPE": SHORTEST_TAPE,
        "REFILL_COST": 1 if model.work > 100 else 3,
        **{status.name: status.value for status in Status},
        "STIFF": STIFF,
        "EVIDENCE": stiffness.EVIDENCE,
        "GLANCE": stiffness.GLANCE,
        "STEPS_LEFT": stiffness.STEPS_LEFT,
        "TIMES_SPENT": stiffness.TIMES_SPENT,
        "PROBES": rest.PROBES,
    }
    reals = {"PINNED": stiffness.PINNED} | {
        name: getattr(rest, name)
        for name in ("STILL", "ALIGNED", "DECAYING", "LASTING", "EARLY", "RAMP")
    }
    return "\n".join(
        [
            *(f"#define {name} {value}" for name, value in macros.items()),
            *(f"constexpr int {name} = {value};" for name, value in integers.items()),
            *map(header, ("launch.h", f"lanes_{device}.h", "math.h", f"math_{device}.h")),
            *[header("pairs_cpu.h")] * target.paired,
            header(f"wide_{'spread' if target.spread else device}.h"),
            *(f"constexpr real {name} = {literal(value)};" for name, value in reals.items()),
            *(_table(name, values) for name, values in tables.items()),
            emitter.text(),
            *map(header, ("tape.h", *["lu.h"] * (family == "rosenbrock"), f"{family}.h")),
            *map(header, ("rest.h", "stepper.h", *["reverse.h"] * backward, f"entry_{device}.h")),
            *["}"] * target.paired,
        ]
    )


def _table(name: str, values: np.ndarray) -> str:
    sizes = "".join(f"[{n}]" for n in values.shape)
    return f"TABLE real {name}{sizes} = {{{', '.join(literal(float(v)) for v in values.flat)}}};"
