import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude


def trace(model):
    return jax.eval_shape(lambda: ude.solve(model, np.ones(3), [0, 1], np.ones((2, 2)))).ys


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (lambda t, y, p: y * y[3], "index 3 .* length 3"),
        (lambda t, y, p: y * y[-4], "index -4 .* length 3"),
        (lambda t, y, p: y * p[1, 2], "index 2 .* length 2"),
        (lambda t, y, p: jnp.zeros(3).at[3].set(y[0]), "index 3 .* length 3"),
    ],
)
def test_an_index_outside_its_array_is_named_by_its_line(model, said):
    with pytest.warns(ude.UdeWarning, match=rf"test_indices.py, line \d+: the {said}"):
        trace(model)


@pytest.mark.filterwarnings("error")
def test_the_ends_of_an_array_are_inside_it():
    assert trace(lambda t, y, p: y.at[-1].add(y[-3] * y[2] * p[-2, 1])[:9]).shape == (2, 3)
