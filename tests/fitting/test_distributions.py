"""Each distribution's density, tails and information, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from ude.fitting.distributions import DISTRIBUTIONS, Cells, Noise, censored

LAWS = {
    "normal": lambda m, s, n: stats.norm(m, s),
    "lognormal": lambda m, s, n: stats.lognorm(s, scale=m),
    "student_t": lambda m, s, n: stats.t(n, m, s),
    "poisson": lambda m, s, n: stats.poisson(m),
    "negative_binomial": lambda m, s, n: stats.nbinom(s, s / (s + m)),
    "binomial": lambda m, s, n: stats.binom(12, m / 12),
}
AT = np.array([5.0, 1.5, 12.0])
YS = np.array([1.0, 4.0, 9.0])
pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.parametrize("name", LAWS)]


def cells(x, like=YS):
    return Cells(*(x[i] * jnp.ones_like(like) for i in range(3)))


def log_density(name, x, ys):
    law = LAWS[name](*x)
    return law.logpmf(ys) if DISTRIBUTIONS[name].counts else law.logpdf(ys)


def differences(function):
    return np.transpose([(function(AT + h) - function(AT - h)) / 2e-5 for h in 1e-5 * np.eye(3)])


def test_densities_and_tails_with_their_slopes(name):
    family, above = DISTRIBUTIONS[name], np.array([False, True, True])

    def ours(x):
        return jnp.r_[-family.cost(YS, cells(x)), family.log_tail(YS, cells(x), above)]

    def theirs(x):
        law = LAWS[name](*x)
        return np.r_[log_density(name, x, YS), np.where(above, law.logsf(YS), law.logcdf(YS))]

    np.testing.assert_allclose(jax.jit(ours)(AT), theirs(AT), rtol=1e-8)
    moving = slice(1 if name == "binomial" else 3)
    slopes = jax.jit(jax.jacfwd(ours))(AT)
    np.testing.assert_allclose(slopes[:, moving], differences(theirs)[:, moving], atol=1e-5)


def test_scoring_gives_the_gradient_and_the_variance_of_the_score(name):
    family, ys = DISTRIBUTIONS[name], LAWS[name](*AT).ppf((np.arange(4000) + 0.5) / 4000)

    def layers(x):
        return jnp.stack(family.scoring(ys, cells(x, ys)))

    r, slopes = jax.jit(lambda x: (layers(x), jax.jacfwd(layers)(x)))(AT)
    score, used = -differences(lambda x: log_density(name, x, ys)), len(r)
    np.testing.assert_allclose(
        np.einsum("ly,lyi->yi", r, slopes)[:, :used], score[:, :used], atol=1e-5
    )
    information = (slopes[:, 0].T @ slopes[:, 0])[:used, :used]
    expected = (score.T @ score / len(ys))[:used, :used]
    scale = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    tolerance = 0.15 if name == "negative_binomial" else 0.06
    np.testing.assert_allclose(information / scale, expected / scale, atol=tolerance)


def test_a_limit_censors_the_right_tail(name):
    ys, codes = np.array([[1.0, 2, 3, 3, 5, 5, 9]]).T, np.array([[0, 0, -1, -2, 1, 2, 0]]).T
    edges, sides = censored((Noise(name, False, 2.0, 8.0),), ys, codes)
    counts = DISTRIBUTIONS[name].counts
    assert edges.ravel().tolist() == ([1, 2, 2, 3, 5, 4, 8] if counts else [2, 2, 3, 3, 5, 5, 8])
    assert sides.ravel().tolist() == [-1, 0 if counts else -1, -1, -1, 1, 1, 1]
