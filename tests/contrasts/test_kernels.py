"""The contrasts' kernels, against plain numpy."""

import numpy as np
import pytest
from scipy import fft

from benchmarks import scenes
from streambss._kernels.matmul import compute_inner_products
from streambss.contrasts import dependence, fastica, max_abs, newton, representations, scores
from streambss.contrasts.estimate import run_steps
from streambss.metrics import isi


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def draw_outputs(rng, kinds, length=4096):
    sources = scenes.standardise(scenes.sources(rng, kinds, length))
    return np.ascontiguousarray(sources.T, np.float32)


def create_rotation(angle):
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


@pytest.mark.parametrize("count", [3, 30])
def test_inner_products_match_numpy(rng, count):
    rows = rng.normal(size=(2 * count, 403))
    parts = rows[:, :400].reshape(len(rows), 4, -1).swapaxes(0, 1)
    np.testing.assert_allclose(
        compute_inner_products(rows, count, 4), parts[:, :count] @ parts.mT, atol=1e-10
    )


def test_scores_are_the_least_squares_fit_of_their_hat_functions(rng):
    outputs = draw_outputs(rng, ["laplace", "skewed", "uniform"])
    fitted = scores.fit_adaptive_scores(outputs, np.zeros(3))
    for y, knots, values in zip(outputs.astype(float), *fitted, strict=True):
        hats, shifted = (
            np.array([np.interp(y + shift, knots, row) for row in np.eye(len(knots))])
            for shift in (0, 1e-7)
        )
        expected = np.linalg.solve(hats @ hats.T, (shifted - hats).sum(axis=1)) @ hats
        assert np.corrcoef(expected, values @ hats)[0, 1] > 0.99


def test_score_evaluation_matches_interpolation(rng):
    outputs = draw_outputs(rng, ["laplace", "uniform"])
    fitted = scores.fit_adaptive_scores(outputs, np.full(2, 0.01))
    values, block_sums = scores.apply_scores(fitted, outputs, 8)
    psi, shifted = (
        np.array(
            [
                np.interp(y + shift, *rest)
                for y, *rest in zip(outputs.astype(float), *fitted, strict=True)
            ]
        )
        for shift in (0, 1e-8)
    )
    np.testing.assert_allclose(
        values, np.vstack([psi - psi.mean(axis=1, keepdims=True), outputs]), atol=1e-4
    )
    expected = np.vstack([(shifted - psi) * 1e8, outputs**2, outputs * psi]).reshape(6, 8, -1)
    np.testing.assert_allclose(block_sums, expected.sum(axis=2), rtol=1e-3, atol=0.01)


@pytest.mark.parametrize("kind", ["laplace", "skewed", "uniform"])
def test_newton_step_measures_known_interference(rng, kind):
    leakage = np.array([[0, 0.03, -0.02], [0.01, 0, 0], [-0.03, 0.02, 0]])
    outputs = ((np.eye(3) + leakage) @ draw_outputs(rng, [kind] * 3, 200_000)).astype(np.float32)
    fitted = scores.fit_adaptive_scores(outputs, np.full(3, 0.03))
    step, variance = newton.compute_newton_step(
        newton.differentiate_samples(outputs, fitted, False)[0]
    )
    np.testing.assert_allclose(step, leakage, atol=0.01)
    assert variance.max() < 1e-4


def test_newton_step_and_variance_solve_each_pair():
    derivatives = np.zeros((newton.PLANE_COUNT, 2, 2))
    derivatives[:3] = [[0, 30], [-20, 0]], [[0, 3999], [2999, 0]], [[0, 1000], [1000, 0]]
    step, variance = newton.compute_newton_step(derivatives)
    inverse = np.linalg.inv([[4000, 1000], [1000, 3000]])
    np.testing.assert_allclose([step[0, 1], step[1, 0]], inverse @ [30, -20])
    np.testing.assert_allclose([variance[0, 1], variance[1, 0]], inverse.diagonal())


def test_bins_measure_interference_between_modulated_gaussians(rng):
    sources = rng.normal(size=(2, 32768)) * rng.uniform(0.3, 1.5, (2, 64)).repeat(512, axis=1)
    leakage = np.array([[0, 0.05], [-0.03, 0]])
    outputs = ((np.eye(2) + leakage) @ sources).astype(np.float32)
    bins = representations.compute_bins(outputs)
    np.testing.assert_allclose(
        np.sort(bins), np.sort(fft.dct(outputs.reshape(2, -1, 256), norm="ortho").reshape(2, -1))
    )
    step, _ = newton.compute_newton_step(representations.differentiate_bins(bins))
    np.testing.assert_allclose(step, leakage, atol=0.02)


def test_detrending_removes_drift_and_a_shared_level(rng):
    sources = draw_outputs(rng, ["uniform"] * 3)
    outputs = sources * np.repeat(np.float32([1, 3]), 2048) + np.linspace(
        -20, 20, 4096, dtype=np.float32
    )
    detrended = representations.detrend_outputs(outputs, 8)
    assert np.corrcoef(detrended.ravel(), sources.ravel())[0, 1] > 0.92


def test_dependence_matches_plain_sums(rng):
    outputs = draw_outputs(rng, ["laplace"] * 3, 16384)
    outputs[:2] = create_rotation(0.5) @ outputs[:2]
    halves = np.abs(outputs).clip(max=dependence.MAX_MAGNITUDE).reshape(3, -1, 2, 128)
    differences = (halves[:, :, 0] - halves[:, :, 1]).reshape(3, -1)
    sums = dependence.measure_dependence(outputs)
    np.testing.assert_allclose(sums[1], differences @ differences.T * (1 - np.eye(3)), atol=0.01)
    assert np.argwhere(dependence.compute_dependence(sums)).tolist() == [[0, 1], [1, 0]]


def test_fixed_point_nonlinearity_returns_its_mean_slope(rng):
    outputs = draw_outputs(rng, ["laplace", "uniform", "skewed"])
    values, mean_slopes = outputs.copy(), np.empty(3)
    fastica.apply_nonlinearity(values, mean_slopes)
    for y, g, mean_slope in zip(outputs.astype(float), values, mean_slopes, strict=True):
        r = (1 + y**2) ** -0.5
        weights = np.linalg.lstsq(np.c_[y * r, r], g)[0]
        assert mean_slope == pytest.approx(np.mean(np.c_[r**3, -y * r**3] @ weights), rel=1e-3)


@pytest.mark.parametrize("kind", ["uniform", "laplace"])
def test_fastica_leaves_an_exact_saddle_point(rng, kind):
    sources = draw_outputs(rng, [kind] * 2)
    mixing = create_rotation(np.pi / 4)
    white = (mixing @ np.hstack([sources, sources[::-1]])).astype(np.float32)
    rotation, is_gaussian = run_steps(fastica.solve_fastica(white, np.eye(2)))
    assert isi(rotation @ mixing) < -25
    assert not is_gaussian.any()


@pytest.mark.parametrize("angle", [-0.7, 0.01, 0.3])
def test_max_abs_sweep_reaches_the_cost_of_a_fine_grid(rng, angle):
    outputs = create_rotation(angle) @ rng.uniform(-1, 1, (2, 500))
    costs = [
        np.ptp(create_rotation(a) @ outputs, axis=1).sum() for a in np.linspace(-0.785, 0.785, 2001)
    ]
    rotated = outputs.copy()
    np.testing.assert_allclose(max_abs.sweep_max_abs(rotated, 1) @ outputs, rotated, atol=1e-12)
    assert np.ptp(rotated, axis=1).sum() <= min(costs) + 1e-6


def test_trackers_keep_the_extremes_of_the_tracked_sides(rng):
    samples, unmixing = rng.uniform(size=(3000, 2)), rng.normal(size=(2, 2))
    kept = max_abs.select_extreme_samples(
        samples, unmixing, np.array([[False, True], [False, False]])
    )
    np.testing.assert_array_equal(
        kept, samples[np.sort(np.argsort(samples @ unmixing[0])[-max_abs.TRACKED_SAMPLES :])]
    )


@pytest.mark.parametrize("detrending", representations.Detrending)
def test_representations_stay_float32(rng, detrending):
    represented = representations.represent_outputs(draw_outputs(rng, ["sine"]), detrending, True)
    assert [array.dtype for array in represented] == [np.float32] * 2
