"""How a launch is divided among threads, and how much scratch memory it needs."""

import math
from typing import NamedTuple

from ude.core.tableaus import tableau
from ude.kernel.survey import Survey

RADIX = 8
"""The base in which reverse.h counts chunks when it places checkpoints."""
SHORTEST_TAPE = 8
_FEWEST_PAIRED, _FEWEST_PAIRED_IF_LONG = 4096, 128
_MOST_WARPS = 4096
_GPU_SCRATCH = 2**28  # bytes


class Geometry(NamedTuple):
    """See `Settings` in launch.h."""

    workers: int
    slices: int
    tape: int = 0
    checkpoints: int = 0


def gpu_lanes(model: Survey) -> int:
    """Threads for each trajectory: enough that a thread's weights and sums stay in registers."""
    share = 2 if model.matrix_work else 4
    return (
        min(32, 1 << max(0, math.ceil(math.log2(model.widest / share)))) if model.widest > 1 else 1
    )


def is_paired(members: int, long: bool = False) -> bool:
    """Whether a CPU thread steps two registers of trajectories, which takes longer to compile."""
    return members >= (_FEWEST_PAIRED_IF_LONG if long else _FEWEST_PAIRED)


def checkpoint_size(states: int) -> int:
    """An upper bound, in reals, and even."""
    return 2 * states + 20


def record_size(states: int, methods: tuple[str, ...]) -> int:
    """An upper bound, in reals."""
    return 3 + states * (1 + max(len(tableau(method).tables["A"]) for method in methods))


def _checkpoints(max_steps: int, tape: int) -> int:
    return RADIX * math.ceil(math.log(2 * max_steps / tape + 2, RADIX))


def _pieces(count: int, size: int) -> int:
    return -(-count // size)


def cpu_geometry(groups: int, members: int, backward: bool, max_steps: int) -> Geometry:
    if not backward:
        return Geometry(groups * _pieces(members, 4), _pieces(members, 4))
    # Long slices sort better, and many slices keep many threads busy.
    many = 0 if is_paired(members) else _pieces(64, groups)
    slices = min(_pieces(members, 8), max(many, _pieces(members, 256)), 512)
    return Geometry(groups * slices, slices, 4096, _checkpoints(max_steps, SHORTEST_TAPE))


def gpu_geometry(
    groups: int, members: int, backward: bool, max_steps: int, lanes: int, sizes: tuple[int, int]
) -> Geometry:
    """`sizes` are the bytes of a record and of a checkpoint."""
    slices = _pieces(members, 32 // lanes)
    if not backward:
        return Geometry(groups * slices, slices)
    record, checkpoint = (size * (32 // lanes) for size in sizes)
    checkpoints = _checkpoints(max_steps, 32)
    most = max(256, min(_MOST_WARPS, _GPU_SCRATCH // (32 * record + checkpoints * checkpoint)))
    slices = min(slices, max(1, most // groups))
    workers = min(groups * slices, most)
    tape = (_GPU_SCRATCH // workers - checkpoints * checkpoint) // record
    return Geometry(workers, slices, min(max(tape, 32), 1024), checkpoints)
