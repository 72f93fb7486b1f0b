"""Starting weights, and the penalty that keeps a network modest."""

from typing import Any

import equinox as eqx
import numpy as np

from ude.fitting.context import Context
from ude.fitting.penalty import Setting
from ude.fitting.unknowns import Layout
from ude.models.network import Network, draw_layers

MOST_FOR_JACOBIAN = 600
"""The most shared unknowns for which a Jacobian, one solve for each, is affordable."""
ANCHOR = 100.0
"""How much more firmly than a weight a parameter is held at what the physics alone gave."""
_GIVE = 0.2  # The relative change at which an anchor has half of its hold.


def _replace(network: Network, weights: tuple, biases: tuple) -> Network:
    return eqx.tree_at(lambda n: (n.weights, n.biases), network, (weights, biases))


def _marked(layout: Layout, last: float, others: float) -> np.ndarray:
    """The layout's guess, with these values in the last and other layers of every Network."""

    def mark(_: int, network: Network) -> Network:
        def fill(arrays: tuple) -> tuple:
            marks = [others] * (len(arrays) - 1) + [last]
            return tuple(np.full(np.shape(a), m) for a, m in zip(arrays, marks, strict=True))

        return _replace(network, fill(network.weights), fill(network.biases))

    return layout.map_networks(mark).guess()


def draw_weights(
    layout: Layout, z: np.ndarray, rng: np.random.Generator, first: bool
) -> np.ndarray:
    """`z` with new weights. The first start keeps a user's own layers, and a fitted Network."""

    def draw(_: int, network: Network) -> Network:
        keep = first and network.is_fitted
        return network if keep else _replace(network, *draw_layers(network.sizes, rng))

    values = layout.map_networks(draw).guess()
    drawn = np.isnan(_marked(layout, np.nan, np.nan))
    for slot in layout.slots:
        if slot.role == "weight" and not first and not drawn[slot.span].any():
            values[slot.span] = rng.permutation(values[slot.span])
    z = z.copy()
    z[layout.weights] = layout.from_values(values)[layout.weights]
    return z


def anchors(z: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Their firmness. It fades where the data has pulled a parameter away in spite of it.

    The physics alone may have bent that one far out of shape, to make up for what it lacks.
    """
    return 1 + (ANCHOR - 1) / (1 + ((z - start) / _GIVE) ** 2)


def inertia(layout: Layout, start: np.ndarray) -> np.ndarray:
    """Damps each weight in its own units, where its coordinate is log-like.

    A small relative change moves a narrow unit by more than its width, and the steps of all the
    other coordinates would have to be as short as its own.
    """
    slopes = np.ones(len(start))
    curved = np.flatnonzero(layout.each(lambda slot: slot.role == "weight" and not slot.linear))
    slopes[curved] = np.cosh(start[curved])
    return slopes**2


def released(layout: Layout, start: np.ndarray) -> np.ndarray:
    """A start that draws every layer of a Network to zero, as suits one that has been trained."""
    ours = np.zeros(len(start), bool)
    ours[: layout.head] = np.isnan(_marked(layout, np.nan, np.nan))
    return np.where(ours, 0.0, start)


def decayed(
    context: Context, setting: Setting, start: np.ndarray, decay: float, firmness: Any = 1.0
) -> Setting:
    """Adds `decay` times the squared distance from the start to the mean squared error.

    That error is in units of each column's spread. Last layers decay to zero. Hidden layers decay
    to their start: at zero they would have no gradient with which to come back. Parameters are
    held `firmness` times as firmly.
    """
    task, layout = context.task, context.task.layout
    held = layout.expand(layout.each(lambda slot: slot.role == "parameter"), task.count)
    last = layout.expand(np.isnan(_marked(layout, np.nan, 0.0)), task.count)
    counts = np.sum([batch.seen.sum(axis=(0, 1)) for batch in task.batches], axis=0)
    scale = counts @ (setting.weight * task.loss.spread) ** 2
    precision = decay * scale * np.where(held, firmness, 1.0)
    precision[layout.head :] /= task.count
    # A typical value follows the trajectories' own values, which are held already.
    precision[layout.shared : layout.head] = 0.0
    return setting._replace(centre=np.where(last, 0.0, start), precision=precision)
