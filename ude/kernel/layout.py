"""Where each parameter lies in a kernel's two packed buffers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.kernel.arrays import WIDE

BUFFERS = ("shared", "own")
"""What a group's members share, and what each has for itself."""
TILE = 16
"""The rows of a tensor-core product. It has half as many columns, and half that depth."""
Order = Literal["columns", "tiles"]


@dataclass(frozen=True)
class BufferSlice:
    buffer: str
    offset: int
    shape: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)


@dataclass(frozen=True)
class MatrixCopy:
    """A shared matrix or its transpose, in the order in which neighbouring lanes read it."""

    original: int
    transposed: bool
    order: Order
    place: BufferSlice

    def arranged(self, matrix: Array) -> Array:
        """See `Packed` in tiles_cuda.h."""
        matrix = matrix.swapaxes(2, 3) if self.transposed else matrix
        if self.order == "columns":
            return matrix.swapaxes(2, 3)
        whole = jnp.pad(matrix, [(0, 0), (0, 0), *((0, -n % TILE) for n in matrix.shape[2:])])
        split = whole.reshape(*whole.shape[:2], whole.shape[2] // TILE, 8, 2, -1, 4, 2)
        return split.transpose(0, 1, 2, 5, 3, 6, 7, 4)


@dataclass(frozen=True)
class BufferLayout:
    places: tuple[BufferSlice, ...]
    copies: tuple[MatrixCopy, ...] = ()

    @staticmethod
    def of(
        shapes: Sequence[tuple[int, ...]], own: Sequence[bool], order: Order | None = None
    ) -> "BufferLayout":
        ends: dict[str, int] = dict.fromkeys(BUFFERS, 0)

        def add(buffer: str, shape: tuple[int, ...]) -> BufferSlice:
            place = BufferSlice(buffer, ends[buffer], shape)
            ends[buffer] = place.end
            return place

        copies = []  # They come first, where tiles are aligned.
        for i, shape in enumerate(shapes):
            if order == "columns" and not own[i] and is_wide_matrix(shape):
                copies.append(MatrixCopy(i, False, order, add("shared", shape)))
            if order == "tiles" and not own[i] and is_wide_matrix(shape):
                whole = tuple(map(padded, shape))
                copies += [MatrixCopy(i, t, order, add("shared", whole)) for t in (False, True)]
        places = [add(BUFFERS[o], shape) for shape, o in zip(shapes, own, strict=True)]
        return BufferLayout(tuple(places), tuple(copies))

    def size(self, buffer: str) -> int:
        return max((p.end for p in self.places if p.buffer == buffer), default=0)

    def copy_of(self, shape: tuple[int, int], data: tuple[int, int, int]) -> MatrixCopy | None:
        """Of the matrix that has this offset and these strides."""
        for copy in self.copies:
            place, flip = self.places[copy.original], -1 if copy.transposed else 1
            if (shape, data) == (place.shape[::flip], (place.offset, *(place.shape[1], 1)[::flip])):
                return copy
        return None

    def pack(self, values: Sequence[Array], dtype: np.dtype) -> list[Array]:
        """The buffers, from values that each have an axis of groups and one of members."""
        parts = {buffer: [] for buffer in BUFFERS}
        parts["shared"] += [copy.arranged(values[copy.original]) for copy in self.copies]
        for place, value in zip(self.places, values, strict=True):
            parts[place.buffer].append(value)
        if any(len(x) > 1 for x in parts["shared"]):  # Each group starts at a multiple of 16 bytes.
            parts["shared"].append(jnp.zeros((1, 1, -self.size("shared") % 4), dtype))
        return [join(parts[buffer], dtype) for buffer in BUFFERS]


def padded(length: int) -> int:
    return -(-length // TILE) * TILE


def is_wide_matrix(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and min(shape) >= WIDE


def join(values: Sequence[Array], dtype: np.dtype) -> Array:
    """Flatten all but the first two axes, broadcast those, and concatenate."""
    if not values:
        return jnp.zeros((1, 1, 0), dtype)
    lead = np.broadcast_shapes(*(x.shape[:2] for x in values))
    flat = [x.reshape(*x.shape[:2], math.prod(x.shape[2:])).astype(dtype) for x in values]
    return jnp.concatenate([jnp.broadcast_to(x, (*lead, x.shape[2])) for x in flat], axis=2)
