"""A Gaussian kernel matrix, computed a tile at a time and never stored."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# TensorFloat-32, a GPU's default, would leave three digits of each distance.
_dot = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def on_gpu() -> bool:
    return jnp.zeros(()).devices().pop().platform != "cpu"


def _exponents(a: Float[Array, "n d"], b: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """Minus half the squared distances."""
    halves = [jnp.sum(x * x, axis=1) / 2 for x in (a, b)]
    return jnp.minimum(_dot(a, b.T) - halves[0][:, None] - halves[1], 0)


@jax.jit
def whole(points: Float[Array, "n d"]) -> Float[Array, "n n"]:
    return jnp.where(jnp.eye(len(points), dtype=bool), 1, jnp.exp(_exponents(points, points)))


@jax.jit
def _product(tiles: Array, vectors: Array, pairs: Array) -> Array:
    """The matrix is symmetric, so a tile above the diagonal serves its mirror image too."""

    def diagonal(tile: tuple[Array, Array]) -> Array:
        return _dot(jnp.exp(_exponents(tile[0], tile[0])), tile[1])

    def add(total: Array, pair: Array) -> tuple[Array, None]:
        i, j = pair
        kernel = jnp.exp(_exponents(tiles[i], tiles[j]))
        total = total.at[i].add(_dot(kernel, vectors[j]))
        return total.at[j].add(_dot(vectors[i].T, kernel).T), None

    return jax.lax.scan(add, jax.lax.map(diagonal, (tiles, vectors)), pairs)[0]


@jax.jit
def _farthest(tiles: Array, pairs: Array) -> Array:
    return jax.lax.map(lambda pair: _exponents(tiles[pair[0]], tiles[pair[1]]).min(), pairs).min()


class Kernel:
    """Of points that are centred, and in units of the bandwidth."""

    def __init__(self, points: Float[np.ndarray, "n d"]) -> None:
        self.size, self.dtype = len(points), points.dtype
        # On a CPU a tile should stay in the cache. On a GPU it should be worth its launches.
        side = int(np.clip(self.size / 8, 1024, 8192)) if on_gpu() else 512
        self.count = -(-self.size // side)
        self.side = -(-self.size // (8 * self.count)) * 8
        # A padded point is at the centre, which is no farther from any point than another point is.
        self._tiles = jnp.asarray(self._tiled(points))
        self._pairs = jnp.asarray(np.stack(np.triu_indices(self.count, 1), axis=1))

    def _tiled(self, rows: np.ndarray) -> np.ndarray:
        padded = np.zeros((self.count * self.side, rows.shape[1]), self.dtype)
        padded[: self.size] = rows
        return padded.reshape(self.count, self.side, -1)

    def __matmul__(self, vectors: Float[np.ndarray, "n b"]) -> Float[np.ndarray, "n b"]:
        found = _product(self._tiles, self._tiled(vectors), self._pairs)
        return np.asarray(found).reshape(-1, vectors.shape[1])[: self.size].astype(np.float64)

    def diameter(self) -> float:
        pairs = np.stack(np.triu_indices(self.count), axis=1)
        return float(np.sqrt(-2 * float(_farthest(self._tiles, pairs))))
