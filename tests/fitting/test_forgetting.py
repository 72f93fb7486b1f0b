import gc

import equinox as eqx
import numpy as np
import pytest

import ude
from ude.fitting import forgetting

TS = np.linspace(0, 3, 8)


class Decay(eqx.Module):
    k: ude.Parameter

    def __call__(self, t, y, args):
        return -self.k * y


@pytest.mark.slow  # it empties the caches that other tests share
def test_programs_are_kept_for_reuse_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(forgetting, "MOST_FITS", 2)
    monkeypatch.setattr(forgetting, "_peaks", [])

    def fit(observe):
        data = ude.Dataset(TS, 2 * np.exp(-0.4 * TS))
        result = ude.fit(Decay(ude.Parameter(1.0)), data, y0=2.0, observe=observe)
        assert result.summary["parameters"]["k"] == pytest.approx(0.4, rel=1e-4)
        gc.collect()
        return forgetting.programs()

    first, *repeats = map(fit, [lambda t, y, args: y] * 3)
    assert first > 0 and repeats == [first, first]
    assert fit(lambda t, y, args: y) < first
