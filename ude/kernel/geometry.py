"""How a launch is divided among threads, and how much scratch memory it needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ude.core.delays import DEGREE
from ude.core.tableaus import tableau
from ude.kernel.layout import padded
from ude.kernel.program import Variant, guards_in_thread
from ude.kernel.survey import survey
from ude.kernel.target import Target, is_paired

RADIX = 8
"""The base in which reverse.h counts chunks when it places checkpoints."""
SHORTEST_TAPE = 8
MOST_STATES_ON_STACK = {"rosenbrock": 12, "explicit": 64}
"""In float64, the matrices then take about 4 kB of a thread's stack, and the stages 11 kB."""
MOST_STATES_IN_REGISTERS = 2
"""In a thread of a team, for its stages to stay there."""
HISTORIES = (2**10, 2**15, 2**31)
"""The steps that a history has room for. A trajectory that needs more is handed to the next."""
_LONGEST_HISTORY = {False: 2**24, True: 2**21}  # reals, on a CPU and on a GPU
_MOST_TEAMS = 4096
_MOST_SHARED_STAGES = 400  # bytes for each thread. More would leave room for too few threads.
_REMEMBERED_STEPS = 64
_WARPS_SCRATCH, _BLOCKS_SCRATCH = 2**29, 2**31  # bytes


class Needs(NamedTuple):
    """Upper bounds, in reals, on what one kernel keeps in scratch memory."""

    record: int
    """For each step, and each trajectory or each thread of a field."""
    checkpoint: int
    copies: int
    """Of each checkpoint, in a team."""
    matrices: int
    """For each thread."""
    model: int
    """For each team: an exchange that is too large for shared memory, and a block's sums."""
    entry: int
    """For each step of each trajectory, in the history of a model with delays."""
    memos: int
    """For each step of a tile. This one is an estimate: the steps that do not fit go without."""
    stages: int
    """For each thread, in shared memory and not in the scratch."""


Tier = tuple[int, Needs, Target]
"""Its kernel's number among those of its method, its needs and its target."""


class Geometry(NamedTuple):
    """See `Settings` and `Tier` in launch.h."""

    slices: int
    tape: int
    checkpoints: int
    memos: int
    tiers: list[tuple[int, int, int, int, int]]


def needs(variant: Variant, method: str, target: Target) -> Needs:
    (family, _, tables, _), hybrid = tableau(method), variant.hybrid
    guards, derivative = guards_in_thread(variant, target), variant.role != "solve"
    states = states_in_thread(hybrid.field.size, target)
    held = guards * (3 if hybrid.slots else 1) + hybrid.slots
    switches = 7 + held * target.lanes + 3 * states if guards else 0
    matrices = states * (states + (1 + derivative) * (states + 2))
    if family == "explicit":
        matrices = states * (1 + derivative) * (len(tables["A"]) + len(tables["DENSE"]))
    elif target.tabulated:  # Its sparse factors lie on a stack of the kernel's own.
        matrices = 0
    itemsize, memos, stages = hybrid.field.dtype.itemsize, 0, 0
    if family == "explicit" and target.tiled:
        entries = target.entries(survey(hybrid.field, target.arrays).sides)
        memos = len(tables["A"]) * min(entries, target.longest_memo(itemsize)) * target.team
    elif family == "explicit" and states > MOST_STATES_IN_REGISTERS:
        # Reverse mode takes no interpolant.
        size = 2 * states * len(tables["A"]) if variant.role == "cotangent" else matrices
        stages = size * _can_share(target, size * itemsize, itemsize)
    checkpoint = 6 * states + 3 * guards + held + 32
    shared = [p for p in variant.gradients.places if p.buffer == "shared" and len(p.shape) == 2]
    return Needs(
        3 + switches + states * (1 + len(tables["A"])),
        checkpoint + checkpoint % 2,
        target.team if guards or target.on_grid else target.seats,
        matrices if states > MOST_STATES_ON_STACK[family] else 0,
        exchange_scratch(target, itemsize)
        + sum(math.prod(map(padded, p.shape)) for p in shared if target.tiled),
        3 + (DEGREE + 1) * states * (1 + derivative + (variant.role == "cotangent"))
        if hybrid.field.lags
        else 0,
        memos,
        stages,
    )


def _can_share(target: Target, each: int, itemsize: int) -> bool:
    """Whether shared memory has room for so many bytes of each thread's, beside the exchange."""
    taken, most = target.shared_bytes(itemsize), target.gpu.shared_memory if target.gpu else 0
    return 0 < taken <= most - each * target.team and each <= _MOST_SHARED_STAGES


def states_in_thread(states: int, target: Target) -> int:
    return target.entries(states) if target.cuda and target.on_grid else states


def exchange_scratch(target: Target, itemsize: int) -> int:
    return 0 if target.shared_bytes(itemsize) else target.exchange * target.seats


def _history(number: int, tier: Needs, target: Target, max_steps: int) -> int:
    most = tier.entry and _LONGEST_HISTORY[target.cuda] // tier.entry
    return min(HISTORIES[min(number, len(HISTORIES) - 1)], most, max_steps + 2)


def _checkpoints(max_steps: int, tape: int) -> int:
    return RADIX * math.ceil(math.log(2 * max_steps / tape + 2, RADIX))


def _pieces(count: int, size: int) -> int:
    return -(-count // size)


def cpu_geometry(
    groups: int, members: int, backward: bool, max_steps: int, tiers: Sequence[Tier]
) -> Geometry:
    def launches(slices: int) -> list[tuple[int, int, int, int, int]]:
        return [(groups * slices, 0, 0, 0, _history(*tier, max_steps)) for tier in tiers]

    if not backward:
        return Geometry(_pieces(members, 4), 0, 0, 0, launches(_pieces(members, 4)))
    # Long slices sort better, and many slices keep many threads busy.
    many = 0 if is_paired(members) else _pieces(64, groups)
    slices = min(_pieces(members, 8), max(many, _pieces(members, 256)), 512)
    checkpoints = _checkpoints(max_steps, SHORTEST_TAPE)
    return Geometry(slices, 2**15, checkpoints, 0, launches(slices))


def gpu_geometry(
    groups: int,
    members: int,
    backward: bool,
    max_steps: int,
    tiers: Sequence[Tier],
    itemsize: int,
) -> Geometry:
    """The scratch is bounded: a kernel that needs much of it gets fewer teams."""
    target, tape, checkpoints, memos = tiers[0][2], 0, 0, 0
    assert target.gpu
    slices = _pieces(members, target.seats)
    room = (_BLOCKS_SCRATCH if target.exchange else _WARPS_SCRATCH) // itemsize

    def scratch(number: int, tier: Needs, target: Target, tape: int) -> int:
        size = (
            tier.model + target.team * tier.matrices + checkpoints * tier.checkpoint * tier.copies
        )
        size += tape * tier.record * (target.team if target.on_grid else target.seats)
        size += target.seats * tier.entry * _history(number, tier, target, max_steps)
        return _pieces(size + memos * (tier.memos > 0), 4) * 4

    if backward:
        checkpoints, first = _checkpoints(max_steps, 32), tiers[0]
        most = max(1, min(_MOST_TEAMS, room // scratch(*first, 64 if target.exchange else 32)))
        if target.exchange and most > target.gpu.multiprocessors:
            most -= most % target.gpu.multiprocessors
        slices = min(slices, max(1, most // groups))
        spare = room // min(groups * slices, most) - scratch(*first, 0)
        step = scratch(*first, 4) // 4 - scratch(*first, 0) // 4
        tape = min(max(spare // step, 32), 256 if target.exchange else 1024)
        memos = max(0, min(spare - tape * step - 8, _REMEMBERED_STEPS * first[1].memos))
    launches = []
    for number, tier, target in tiers:
        tasks = groups * (slices if backward else _pieces(members, target.seats))
        size, teams = (
            scratch(number, tier, target, tape),
            min(tasks, _MOST_TEAMS) if backward else tasks,
        )
        teams = max(1, min(teams, room // size)) if size else teams
        block = target.team if target.exchange else 0
        history = _history(number, tier, target, max_steps)
        shared = target.shared_bytes(itemsize) + tier.stages * target.team * itemsize
        launches.append((teams, size, block, shared, history))
    return Geometry(slices, tape, checkpoints, memos, launches)
