import equinox as eqx
import numpy as np
import pandas as pd
import pytest

import ude

NAN = np.nan


class Decay(eqx.Module):
    rate: ude.Parameter

    def __call__(self, t, y, args):
        return -self.rate * y


def test_replicates_give_their_mean_in_any_order():
    ts, ys = np.r_[0, 0, 0, 1, 1], np.array([[0.1, 0.2, 0.6, 5, 6], [NAN, NAN, NAN, 7, 9]]).T
    firsts = [ude.Dataset(ts[o], ys[o]).first for o in ([0, 1, 2, 3, 4], [4, 2, 1, 3, 0])]
    np.testing.assert_allclose(firsts[0], [[0.3, 8]])
    np.testing.assert_array_equal(*firsts)


def test_a_sample_after_a_dose_is_no_replicate_of_those_before():
    columns = {"t": [0, 0, 0, 0, 1], "amt": [NAN, NAN, 10, NAN, NAN], "A": [1, 2, NAN, 11.5, 4]}
    assert ude.read_data(pd.DataFrame(columns), doses={"amt": "A"}).first == 1.5


@pytest.mark.parametrize(("ys", "t0"), [([NAN, 2, 1], None), ([2, 1, 0.5], -1)])
def test_a_python_model_that_starts_at_a_later_observation_warns(ys, t0):
    data = ude.Dataset([0, 1, 2], ys, columns=["x"], t0=t0)
    with pytest.warns(ude.UdeWarning, match="x starts at its first observation.*after the start"):
        ude.Problem(Decay(ude.Parameter(1.0)), data)


def test_a_start_that_is_given_does_not(recwarn):
    ude.Problem(Decay(ude.Parameter(1.0)), ude.Dataset([0, 1, 2], [NAN, 2, 1], first=[[4]]))
    assert not [w for w in recwarn if w.category is ude.UdeWarning]
