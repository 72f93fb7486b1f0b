import numpy as np
import pytest

import ude


def test_blocks_lists_and_single_series_give_the_same_trajectories():
    ts, ys = np.array([2.0, 0.0, 1.0]), np.arange(6.0).reshape(2, 3, 1)
    for data in (ude.Dataset(ts, ys), ude.Dataset([ts, ts], list(ys[..., 0]))):
        assert not data.single
        assert np.array_equal(data.ts[1], [0, 1, 2])
        assert np.array_equal(data.ys[1][:, 0], [4, 5, 3])
    assert ude.Dataset(ts, ys[0, :, 0]).single


def test_first_observations_skip_missing_cells():
    data = ude.Dataset([0, 1], [[1, np.nan], [2, 5]])
    assert (data.first.tolist(), data.points) == ([[1, 5]], 3)


def test_the_last_part_keeps_its_start_and_its_doses():
    doses = {0: ude.Doses([4.0], [1.0], [4])}
    ys = np.c_[np.arange(5.0), [np.nan] * 4 + [9]]
    train, test = ude.Dataset(np.arange(5.0), ys, doses=doses).split(last=0.25)
    assert (train.ts[0].tolist(), test.ts[0].tolist()) == ([0, 1, 2, 3], [4])
    assert (test.t0[0], test.first[0, 0], test.doses[0][0].seen_from[0]) == (0, 0, 0)
    assert np.isnan(train.first[0, 1])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ys": [1, 2, 3]}, r"times of shape \(2,\)"),
        ({"ys": [1, np.inf]}, "infinite value"),
        ({"ts": [0, np.nan]}, "missing or infinite time"),
        ({"ys": ["a", "b"]}, "array of numbers"),
        ({"t0": 0.5}, "before its start"),
        ({"columns": ["a", "b"]}, "1 different columns"),
        ({"doses": {0: ude.Doses([-1.0], [1.0])}}, "before the start"),
        ({"inputs": {"u": [1, 2]}}, "must be a ude.Input"),
        ({"covariates": {"w": [1, 2]}}, "one for each of 1"),
    ],
)
def test_bad_arrays_are_named(given, message):
    with pytest.raises(ude.InputError, match=message):
        ude.Dataset(**{"ts": [0, 1], "ys": [1, 2]} | given)
