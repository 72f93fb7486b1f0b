"""A small network that works in the units of the equations around it."""

import itertools
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ude.core.errors import InputError

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "sin": jnp.sin,
    "rbf": lambda x: jnp.exp(-x * x),
}


class Scales(eqx.Module):
    """What `ude.fit` measures about a network's surroundings. None of it is trained."""

    centre: Float[ArrayLike, " inputs"]
    gain: Float[ArrayLike, " inputs"]
    """One over each input's spread."""
    output: Float[ArrayLike, " outputs"]
    active: Float[ArrayLike, ""]
    """1, or 0 to leave the physics alone."""
    factors: Float[ArrayLike, "2 inputs+1"] | None = None
    """Two affine functions of the scaled inputs, whose product is the simple term; or zeros."""


class Network(eqx.Module):
    """A multilayer perceptron whose inputs and outputs `ude.fit` scales from the data.

    Call it with scalars or vectors, as `net(x, y)` or `net(state)`; it returns `(outputs,)`. It
    starts near zero, so that a fit begins from the known physics. A fit may add a simple term, such
    as a multiple of one input, to the layers' output.

    Args:
        inputs, outputs: How many numbers go in and come out.
        hidden: The width of each hidden layer.
        activation: A function, or a name such as "tanh".
        min, max: Bounds on every output. `min=0` makes the outputs positive.
        zero_at_zero: Makes the outputs zero where all the inputs are zero.
        key: Draws the weights. `ude.fit` draws them again from its `seed`.
        name: The name in results. The default is the network's place in the model.
    """

    weights: tuple[Float[ArrayLike, "_ _"], ...]
    biases: tuple[Float[ArrayLike, " _"], ...]
    coefficients: Float[ArrayLike, " outputs"] | None
    """Of the simple term."""
    scales: Scales
    activation: Callable[[Array], Array] = eqx.field(static=True)
    min: float | None = eqx.field(static=True)
    max: float | None = eqx.field(static=True)
    zero_at_zero: bool = eqx.field(static=True)
    name: str | None = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        outputs: int = 1,
        *,
        hidden: Sequence[int] = (16,),
        activation: str | Callable[[Array], Array] = "tanh",
        min: float | None = None,
        max: float | None = None,
        zero_at_zero: bool = False,
        key: PRNGKeyArray | None = None,
        name: str | None = None,
    ) -> None:
        who = f'The network "{name}"' if name else "A Network"
        sizes = [inputs, *([hidden] if isinstance(hidden, int) else hidden), outputs]
        if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
            raise InputError(f"{who} has the layer sizes {sizes}. Use whole numbers above 0.")
        if isinstance(activation, str) and activation not in ACTIVATIONS:
            raise InputError(
                f'{who} has the activation "{activation}". Choose from {", ".join(ACTIVATIONS)}.'
            )
        self.min = None if min is None or min == -np.inf else float(min)
        self.max = None if max is None or max == np.inf else float(max)
        low, high = (-np.inf if min is None else min), (np.inf if max is None else max)
        if not low < high:
            raise InputError(f"{who} has min {min} and max {max}. Make min the smaller.")
        if zero_at_zero and not low <= 0 <= high:
            raise InputError(f"{who} cannot be zero at zero: its bounds leave zero out.")
        seed = 0 if key is None else np.asarray(jax.random.key_data(key)).tolist()
        self.weights, self.biases = draw_layers(sizes, np.random.default_rng(seed))
        self.coefficients, factors = np.zeros(outputs), np.zeros((2, inputs + 1))
        self.scales = Scales(
            np.zeros(inputs), np.ones(inputs), np.ones(outputs), np.ones(()), factors
        )
        self.activation = ACTIVATIONS[activation] if isinstance(activation, str) else activation
        self.zero_at_zero = zero_at_zero
        self.name = name

    @property
    def sizes(self) -> list[int]:
        hidden = (np.shape(bias)[0] for bias in self.biases[:-1])
        return [np.size(self.scales.centre), *hidden, np.size(self.scales.output)]

    @property
    def is_fitted(self) -> bool:
        """Whether a fit has set the scales. A later fit keeps them, and starts from the weights."""
        return bool(np.any(self.scales.gain != 1) or np.any(self.scales.output != 1))

    def __call__(self, *inputs: ArrayLike) -> Float[Array, " outputs"]:
        x = self.join(*inputs)
        scales = jax.tree.map(lambda a: jnp.asarray(a, x.dtype), self.scales)
        scales = jax.lax.stop_gradient(scales)
        raw = self._layers((x - scales.centre) * scales.gain)
        if self.min is None and self.max is None:
            if self.zero_at_zero:
                raw = raw - self._layers(-scales.centre * scales.gain)
            return raw * (scales.output * scales.active)
        out = self._bound(raw, scales.output)
        if self.zero_at_zero:
            # Subtracting the value at zero could leave the bounds; a factor in [0, 1) cannot.
            reach = jnp.abs(scales.centre) + 1 / scales.gain
            out = out * jnp.tanh(jnp.sum(jnp.abs(x) / reach))
        return out * scales.active + self.rest * (1 - scales.active)

    @property
    def rest(self) -> float:
        """The allowed output that is nearest to zero."""
        return float(np.clip(0.0, self.min, np.inf if self.max is None else self.max))

    def join(self, *inputs: ArrayLike) -> Float[Array, " inputs"]:
        """The arguments of a call, as one vector."""
        x = jnp.concatenate([jnp.ravel(jnp.asarray(part)) for part in inputs])
        if x.size != self.sizes[0]:
            who = f'The network "{self.name}"' if self.name else "A Network"
            raise InputError(f"{who} takes {self.sizes[0]} inputs, but was called with {x.size}.")
        return x.astype(jnp.result_type(x, 0.0))

    def _layers(self, inputs: Array) -> Array:
        x = inputs if self.weights else jnp.zeros((), inputs.dtype)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = self.activation(x) if depth else x
            x = jnp.asarray(weight, x.dtype) @ x + jnp.asarray(bias, x.dtype)
        if self.coefficients is None:
            return x
        factors = jax.lax.stop_gradient(jnp.asarray(self.scales.factors, x.dtype))
        first, second = (jnp.sum(row[1:] * inputs) + row[0] for row in factors)
        return x + jnp.asarray(self.coefficients, x.dtype) * (first * second)

    def _bound(self, raw: Array, scale: Array) -> Array:
        if self.min is not None and self.max is not None:
            width = self.max - self.min
            # Start at zero, or a little inside the bound that is nearest to it.
            margin = jnp.minimum(0.3 * scale / width, 0.5)
            start = jnp.clip((self.rest - self.min) / width, margin, 1 - margin)
            slope = jnp.minimum(scale / (width * start * (1 - start)), 4.0)
            return self.min + width * jax.nn.sigmoid(slope * raw + jnp.log(start / (1 - start)))
        sign, edge = (1.0, self.min) if self.min is not None else (-1.0, self.max)
        assert edge is not None
        room = sign * (self.rest - edge) / scale
        return edge + sign * 0.5 * scale * jax.nn.softplus(2 * (raw + room))


def draw_layers(
    sizes: Sequence[int], rng: np.random.Generator
) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
    """Weights and biases that vary over inputs of unit spread, with a last layer near zero."""
    weights = [rng.normal(size=(m, n)) / np.sqrt(n) for n, m in itertools.pairwise(sizes)]
    biases = [rng.normal(size=m) * 0.5 for m in sizes[1:]]
    weights[-1], biases[-1] = weights[-1] * 0.01, biases[-1] * 0.0
    return tuple(weights), tuple(biases)
