import equinox as eqx
import jax
import numpy as np
import pytest

import ude
from ude.models.network import Scales

POINTS = np.random.default_rng(0).normal(size=(200, 2)) * 30


def wild(network):
    """With large weights, and scales far from one."""
    network = eqx.tree_at(lambda n: n.weights[-1], network, network.weights[-1] * 300)
    scales = Scales(
        np.array([5.0, -2.0]), np.array([0.1, 0.2]), np.array([7.0]), np.ones(()), np.zeros((2, 3))
    )
    return eqx.tree_at(lambda n: n.scales, network, scales)


@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize(("low", "high"), [(None, None), (0, None), (None, 2), (-1, 3), (0, 1)])
def test_outputs_keep_their_bounds_and_their_zero(low, high, zero):
    network = wild(ude.Network(2, min=low, max=high, zero_at_zero=zero))
    outputs = jax.vmap(network)(POINTS)
    assert np.ptp(outputs) > 0.1
    assert (low is None or outputs.min() >= low) and (high is None or outputs.max() <= high)
    assert (abs(network(0.0, 0.0)[0]) < 1e-5) == zero


def test_it_starts_near_zero_and_takes_scalars_or_a_vector():
    network = ude.Network(2, 3)
    assert np.abs(jax.vmap(network)(POINTS)).max() < 0.05
    assert np.array_equal(network(1.0, 2), network(np.array([1.0, 2.0])))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ude.Network(2)(1.0), "takes 2 inputs"),
        (lambda: ude.Network(1, activation="tan"), "Choose from tanh"),
        (lambda: ude.Network(1, hidden=[0]), "whole numbers"),
        (lambda: ude.Network(1, min=1, zero_at_zero=True), "leave zero out"),
        (lambda: ude.Parameter(-1, min=0), "outside its bounds"),
        (lambda: ude.Parameter(1, min=1, max=1), "min the smaller"),
        (lambda: ude.Parameter(np.nan), "finite"),
        (lambda: ude.Parameter(1, per="day"), 'Use "id"'),
        (lambda: ude.Parameter(1, prior=("lognormal", 1, 1)), "needs min 0"),
    ],
)
def test_bad_declarations_are_named(make, message):
    with pytest.raises(ude.InputError, match=message):
        make()
