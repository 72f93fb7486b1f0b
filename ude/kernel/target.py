"""How a kernel lays trajectories and their vectors over SIMD lanes or GPU threads."""

import math
from typing import NamedTuple

from ude.core.mass import mass_of
from ude.core.problem import Field
from ude.kernel.arrays import WIDE, Arrays
from ude.kernel.fields import FieldArrays
from ude.kernel.layout import TILE, padded
from ude.kernel.linear_algebra import LARGEST
from ude.kernel.sparse import ScalarArrays
from ude.kernel.survey import (
    MOST_ELEMENTS,
    MOST_GRID_SCALARS,
    MOST_SCALAR_STATES,
    ModelSurvey,
    survey,
)

MOST_STATES = 256
"""In a kernel that is neither on a grid nor tabulated."""
MOST_DENSE_STATES = 64
"""In a stiff kernel whose Jacobian is dense, and in any on a GPU."""
_FEWEST_SPARSE_STATES = 25
_MOST_COUPLINGS = 1_000_000
_MOST_COMPILED_SCALARS = 1000  # With its derivatives, g++ takes about ten seconds over so many.
_FEWEST_GRID_STATES = 32
_MOST_UNROLLED_WORK = 2500
_MOST_GPU_STATE = 2**17  # bytes. A thread's stack then takes about 8 kB.
_FEWEST_PAIRED, _FEWEST_PAIRED_IF_LONG = 4096, 128
_LONGEST_MEMO = 2**15  # A field's tape would otherwise outgrow a CPU's caches.
_BUSY_REGISTERS = 166
_MOST_THREADS = {4: 384, 8: 256}
"""On a multiprocessor, by a number's bytes. Any more would have too few registers each."""
_POINTS = 5  # of a grid, for each thread of a large ensemble
_LIGHT_POINT = 64  # instructions for each point of a grid. A network there needs every register.
_FEWEST_TILED = 512  # multiply-adds in wide matrices


class Gpu(NamedTuple):
    architecture: int
    multiprocessors: int

    @property
    def shared_memory(self) -> int:
        """The bytes that one block may take."""
        return (96 if self.architecture >= 80 else 47) * 1024


class Target(NamedTuple):
    gpu: Gpu | None = None
    lanes: int = 1
    """GPU threads for each trajectory."""
    spread: bool = False
    """Whether the CPU's lanes hold one trajectory's vectors, not many trajectories."""
    paired: bool = False
    """Whether the CPU's lanes fill two registers."""
    on_grid: bool = False
    """Whether the state is one of the vectors that are spread."""
    sparse: bool = False
    """Whether a stiff method keeps only the entries of its matrices that are not zero."""
    tabulated: bool = False
    """Whether the model is a table that a loop runs through, and not compiled. On a CPU only."""
    narrow: bool = False
    """Whether the CPU's registers are the smallest, since more lanes would only fill its caches."""
    tiled: bool = False
    """Whether a block's trajectories are the columns of tensor-core products."""
    team: int = 32
    """GPU threads that step together: a warp, or a block."""
    resident: int = 1
    """Teams that a multiprocessor should have registers for."""
    exchange: int = 0
    """Numbers for each trajectory in the memory through which a team passes vectors."""

    @property
    def cuda(self) -> bool:
        return self.gpu is not None

    @property
    def arrays(self) -> type[Arrays]:
        scalar = self.sparse or self.tabulated
        return FieldArrays if self.on_grid else ScalarArrays if scalar else Arrays

    @property
    def seats(self) -> int:
        """Trajectories in a team."""
        return self.team // self.lanes

    def entries(self, length: int) -> int:
        """Of a vector, in one GPU thread."""
        return -(-length // self.lanes)

    def spare_numbers(self, itemsize: int) -> int:
        """That a thread of a tile can hold in the registers that stepping leaves free."""
        warps = math.ceil(self.team * self.resident / 128)  # on each of four schedulers
        return max(0, min(512 // warps, 255) - _BUSY_REGISTERS) * 4 // itemsize

    def longest_memo(self, itemsize: int) -> int:
        """The most numbers that a thread stores of one evaluation, for reverse mode to use again.

        On a GPU only matrix products cost more than storing them does.
        """
        return self.spare_numbers(itemsize) // 2 * self.tiled if self.cuda else _LONGEST_MEMO

    def shared_bytes(self, itemsize: int) -> int:
        """The exchange lies in shared memory if it fits, and else in the scratch."""
        size = self.exchange * self.seats * itemsize
        return size if self.gpu and size <= self.gpu.shared_memory else 0


def is_on_grid(field: Field, cuda: bool, alone: bool = False) -> bool:
    """Whether an explicit kernel without switches should keep the state as one vector.

    On a CPU, a light model of few states is faster with a trajectory in each lane, unless it is
    `alone`. On a GPU, threads that share a dense layer should not each repeat the whole state.
    """
    fewest = WIDE if cuda else _FEWEST_GRID_STATES
    if field.size < fewest or (found := survey(field, FieldArrays)).obstacle:
        return False
    if cuda and max(field.size, found.longest / 2) * field.dtype.itemsize > _MOST_GPU_STATE:
        return False
    if cuda and found.matrix_work >= _FEWEST_TILED and max(found.longest, 2 * field.size) > 1024:
        return False  # In a tile, a trajectory has at most 32 threads.
    if found.scalars > MOST_GRID_SCALARS:
        return False
    if field.size > MOST_STATES or (cuda and found.matrix_work):
        return True
    pointwise = found.work - found.matrix_work
    loops = pointwise >= max(_FEWEST_GRID_STATES / 2 * found.nodes, found.matrix_work)
    heavy = cuda or alone or pointwise > _MOST_UNROLLED_WORK
    return field.size >= _FEWEST_GRID_STATES and loops and heavy


def is_paired(members: int, long: bool = False) -> bool:
    """Whether a CPU thread steps two registers of trajectories, which takes longer to compile."""
    return members >= (_FEWEST_PAIRED_IF_LONG if long else _FEWEST_PAIRED)


def is_sparse(field: Field, cuda: bool) -> bool:
    """Whether a stiff kernel can and should work with a sparse Jacobian."""
    if field.mass or field.lags:
        return False
    if (
        not _FEWEST_SPARSE_STATES
        <= field.size
        <= (MOST_DENSE_STATES if cuda else MOST_SCALAR_STATES)
    ):
        return False
    if field.size <= MOST_DENSE_STATES:
        if survey(field, Arrays).matrix_work:
            return False
        found = survey(field, ScalarArrays)
        few = not cuda or found.elements <= _MOST_COMPILED_SCALARS
        return few and not found.obstacle and 4 * found.couplings <= field.size * found.elements
    found = survey(field, FieldArrays if is_on_grid(field, False, alone=True) else ScalarArrays)
    small = found.elements <= MOST_ELEMENTS and found.couplings <= _MOST_COUPLINGS
    return small and not found.obstacle


def obstacle(field: Field, cuda: bool, stiff: bool, smooth: bool) -> str | None:
    """Why no kernel can step a model. `smooth` says that it has no switch, event or fold."""
    if field.mass and (count := len(mass_of(field.mass).left)) > LARGEST:
        return f"a kernel takes at most {LARGEST} constraints, and there are {count}"
    if stiff and field.size > MOST_DENSE_STATES:
        limit = f"rodas5p takes at most {MOST_DENSE_STATES} states, and there are {field.size}"
        more = "on a GPU" if cuda else "unless the model is a sparse one of moderate size"
        return None if is_sparse(field, cuda) else f"{limit}, {more}"
    if smooth and not stiff and is_on_grid(field, cuda):
        return None
    if field.size <= MOST_STATES:
        return survey(field, Arrays).obstacle
    if not cuda and not survey(field, ScalarArrays).obstacle:
        return None
    return survey(field, FieldArrays).obstacle or (
        f"the state has {field.size} numbers, and a kernel takes more than {MOST_STATES} only of "
        "a field without switches" + (f", up to {_MOST_GPU_STATE // 1024} kB" if cuda else "")
    )


def matrix_weights(field: Field, cuda: bool, smooth: bool) -> int:
    """Those that a kernel would read as wide matrices."""
    on_grid = field.size > MOST_STATES or (smooth and is_on_grid(field, cuda))
    return survey(field, FieldArrays if on_grid else Arrays).weights


def cpu_target(field: Field, stiff: bool, smooth: bool, members: int, paired: bool) -> Target:
    tables = Target(tabulated=True, narrow=members * field.dtype.itemsize <= 16)
    if stiff and is_sparse(field, False):
        return tables._replace(sparse=True)
    if smooth and not stiff and is_on_grid(field, False, members == 1):
        return Target(spread=True, on_grid=True)
    if field.size > MOST_STATES:
        return tables
    model = survey(field, Arrays)
    slow_to_compile = model.scalars > _MOST_COMPILED_SCALARS and model.elements < 3 * model.scalars
    if slow_to_compile and not (stiff or paired or survey(field, ScalarArrays).obstacle):
        return tables
    return Target(spread=members == 1 and model.widest > 1, paired=paired)


def gpu_target(
    field: Field, stiff: bool, smooth: bool, gpu: Gpu, groups: int, members: int
) -> Target:
    if stiff and is_sparse(field, True):
        return Target(gpu, sparse=True)
    on_grid = smooth and not stiff and is_on_grid(field, True)
    model = survey(field, FieldArrays if on_grid else Arrays)
    if model.matrix_work >= _FEWEST_TILED and gpu.architecture >= 80:
        target = _tiles(model, gpu, groups, members, field.dtype.itemsize)._replace(on_grid=on_grid)
    elif on_grid:
        target = _grid(model, field.size, gpu, groups * members)
        if model.work <= _LIGHT_POINT * model.widest and target.entries(model.widest) <= _POINTS:
            target = _crowded(target, groups * members, field.dtype.itemsize)
    else:  # Enough threads that each one's weights and sums stay in registers.
        share = 2 if model.matrix_work else 4
        target = Target(gpu, min(32, _power_of_two(model.widest / share)))
        return _crowded(target, groups * members, field.dtype.itemsize) if smooth else target
    return target._replace(exchange=_exchange(model, target, field.dtype.itemsize))


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(math.log2(least)))


def _crowded(target: Target, count: int, itemsize: int) -> Target:
    """Threads that cannot all run at once give up some registers, if they work in float32."""
    assert target.gpu
    if itemsize > 4 or count * target.lanes <= 256 * target.gpu.multiprocessors:
        return target
    return target._replace(resident=max(1, _MOST_THREADS[itemsize] // target.team))


def _tiles(model: ModelSurvey, gpu: Gpu, groups: int, members: int, itemsize: int) -> Target:
    """A large ensemble shares each weight widely. A small one gives a trajectory more threads."""
    each = groups * members / gpu.multiprocessors
    lanes = _power_of_two(max(4, 0.7 * model.widest**0.5, min(model.widest / 4, 200 / each)))
    lanes = min(lanes, 32)
    seats = 16 if min(each, members) > 12 and lanes < 32 else 8
    wanted, team = math.ceil(each / seats), lanes * seats
    threads = _MOST_THREADS[itemsize]
    # Light threads can do with fewer, if that lets all tiles run at once.
    light = itemsize == 4 and model.widest <= 8 * lanes
    resident = wanted if light and wanted * team <= 640 else min(wanted, threads // team)
    return Target(gpu, lanes, tiled=True, team=team, resident=resident)


def _grid(model: ModelSurvey, states: int, gpu: Gpu, count: int) -> Target:
    """A few points for each thread, in the number that leaves the fewest threads idle."""
    points = 2 if count * model.widest < 512 * gpu.multiprocessors else _POINTS
    choices = [4, 8, 16, 32, *(range(64, 1025, 32) if states > MOST_DENSE_STATES else ())]

    def cost(lanes: int) -> float:
        entries = -(-model.widest // lanes)
        return entries * lanes * (1 + 0.1 * abs(math.log(entries / points)))

    enough = [n for n in choices if 2 * points * n >= model.widest] or choices[-1:]
    lanes = min(enough, key=cost)
    return Target(gpu, lanes, on_grid=True, team=max(32, lanes))


def _exchange(model: ModelSurvey, target: Target, itemsize: int) -> int:
    """Room for all that a function passes, or as much as the shared memory holds.

    Rows that start 8 banks apart let a warp read a tensor-core operand in one go.
    """
    assert target.gpu
    least = padded(model.longest) * (2 if target.tiled else 1)
    wanted = max(least, model.sides + padded(model.widest)) if target.tiled else 2 * least
    room = target.gpu.shared_memory // (itemsize * target.seats) // TILE * TILE - TILE
    return (min(wanted, room) if least <= room else wanted) + 8
