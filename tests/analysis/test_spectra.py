import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial.distance as distance
import scipy.stats

import ude
from ude.analysis import gaussian

CLOUD = np.random.default_rng(0).random((600, 3))


def matrix(points, bandwidth):
    return np.exp(-distance.cdist(points, points, "sqeuclidean") / (2 * bandwidth**2))


@pytest.mark.slow
def test_the_reference_case_in_little_memory():
    points = np.random.default_rng(0).random((10_000, 15)).astype(np.float32)
    run = ude.kernel_spectrum
    tracemalloc.start()
    found = run(points, 16)
    host = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    expected = [6154.2201, 211.9815, 209.6450, 207.9800, 206.4950, 188.4817]
    np.testing.assert_allclose(found.values[[0, 1, 2, 3, 4, 15]], expected, rtol=1e-5)
    np.testing.assert_allclose(found.diameter**2, 7.561178, rtol=1e-6)
    np.testing.assert_allclose((found.bandwidth / found.diameter) ** 2, 0.329795, rtol=1e-5)
    kernel = gaussian.Kernel(points)
    block = kernel._tiled(np.zeros((10_000, 32)))
    program = gaussian._product.lower(kernel._tiles, block, kernel._pairs).compile()
    assert host + program.memory_analysis().temp_size_in_bytes + 3 * block.nbytes < 200e6


@pytest.mark.slow("None")
@pytest.mark.parametrize("k", [5, None])
def test_eigenpairs_match_scipy(k):
    found = ude.kernel_spectrum(CLOUD, k, bandwidth=0.1)
    stored = matrix(CLOUD, 0.1)
    np.testing.assert_allclose(found.values, scipy.linalg.eigvalsh(stored)[::-1][:k], atol=1e-8)
    np.testing.assert_allclose(stored @ found.vectors, found.vectors * found.values, atol=1e-4)
    np.testing.assert_allclose(found.vectors.T @ found.vectors, np.eye(k or 600), atol=1e-10)
    np.testing.assert_allclose(found.diameter, distance.pdist(CLOUD).max())


def test_float32_points_far_apart_keep_their_digits():
    points = (CLOUD + 3000 * (np.arange(600) % 2)[:, None]).astype(np.float32)
    expected = scipy.linalg.eigvalsh(matrix(points, 0.3))[::-1][:5]
    np.testing.assert_allclose(ude.kernel_spectrum(points, 5, bandwidth=0.3).values, expected)


def test_a_kernel_of_low_rank():
    points = np.repeat(np.eye(3), 200, axis=0)
    found, off = ude.kernel_spectrum(points, 5, bandwidth=1), np.exp(-1)
    np.testing.assert_allclose(
        found.values / 200, [1 + 2 * off, 1 - off, 1 - off, 0, 0], atol=1e-12
    )
    np.testing.assert_allclose(found.vectors.T @ found.vectors, np.eye(5), atol=1e-10)


@pytest.mark.slow
def test_the_whole_map_gives_diffusion_distances():
    found = ude.diffusion_map(CLOUD, 599, bandwidth=0.2, alpha=0.5, time=2)
    weights = matrix(CLOUD, 0.2)
    weights /= np.sqrt(np.outer(weights.sum(1), weights.sum(1)))
    walk, stationary = weights / weights.sum(1)[:, None], weights.sum(1) / weights.sum()
    expected = distance.pdist(walk[:50] @ walk / np.sqrt(stationary))
    np.testing.assert_allclose(distance.pdist(found.coordinates[:50]), expected, rtol=1e-8)
    top = ude.diffusion_map(CLOUD, 4, bandwidth=0.2, alpha=0.5, time=2, tolerance=1e-9)
    np.testing.assert_allclose(top.coordinates, found.coordinates[:, :4], atol=1e-6)


def test_a_spiral_is_unrolled():
    angle = np.linspace(3, 15, 600)
    spiral = angle[:, None] * np.c_[np.cos(angle), np.sin(angle), 0 * angle]
    found = ude.diffusion_map(spiral, 1, neighbors=10)
    assert abs(scipy.stats.spearmanr(found.coordinates[:, 0], angle).statistic) > 0.9999


def test_a_trajectory_is_one_point():
    rates, ts = np.linspace(0.1, 2, 30), np.linspace(0, 2, 9)
    sol = ude.solve_ensemble(lambda t, y, k: -k * y, np.ones(30), ts, rates)
    exact = np.exp(-np.outer(rates, ts))
    bandwidth = np.sqrt(distance.pdist(exact, "sqeuclidean").mean())
    expected = scipy.linalg.eigvalsh(matrix(exact, bandwidth))[::-1][:3]
    np.testing.assert_allclose(ude.kernel_spectrum(sol, 3).values, expected, rtol=1e-3)


def test_groups_that_the_walk_cannot_cross_are_reported():
    with pytest.warns(ude.UdeWarning, match="groups"):
        ude.diffusion_map(CLOUD + 50 * (np.arange(600) % 2)[:, None], bandwidth=0.3)


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        ([[0, 1], [np.nan, 2]], {}, "row 1"),
        ([[0, 1], [2]], {}, "rows of one length"),
        (np.ones((4, 2)), {}, "coincide"),
        (CLOUD, {"k": 601}, "from 1 to 600"),
        (CLOUD, {"bandwidth": 1, "neighbors": 3}, "no bandwidth beside"),
        (np.arange(2e6), {}, "Ask for the largest few"),
    ],
)
def test_bad_input(points, options, message):
    with pytest.raises(ude.InputError, match=message):
        ude.kernel_spectrum(points, **options)


@pytest.mark.parametrize("n", [40, 600])
def test_points_far_away_cost_the_others_no_digits(n):
    points = CLOUD[:n].copy()
    points[0], points[n // 2 :] = 1e30, points[n // 2 :] + 1e7
    expected = scipy.linalg.eigvalsh(matrix(points, 0.3))[::-1][:4]
    np.testing.assert_allclose(ude.kernel_spectrum(points, 4, bandwidth=0.3).values, expected, 1e-6)


def test_equal_points_have_no_bandwidth():
    with pytest.raises(ude.InputError, match="coincide"):
        ude.kernel_spectrum(np.full((700, 3), 0.1), 2)
