"""Stuck-channel detection and channel prediction, against plain numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streambss.stages.imputation import MIN_STUCK_SAMPLES, ChannelPredictor, StuckChannelDetector


def create_mixture(source_count, channel_count):
    rng = np.random.default_rng(0)
    mixture = rng.laplace(size=(5000, source_count)) @ rng.normal(
        size=(source_count, channel_count)
    )
    return (mixture + 50) * np.geomspace(1e-6, 1e6, channel_count)


@given(seed=st.integers(0, 1000), cuts=st.lists(st.integers(0, 600), max_size=8))
def test_stuck_mask_matches_run_lengths_for_any_split(seed, cuts):
    rng = np.random.default_rng(seed)
    columns = [
        rng.integers(3, size=600).repeat(rng.choice([1, 1, 30, 31, 32, 70], 600)) for _ in "abc"
    ]
    samples = np.column_stack([column[:600] for column in columns]).astype(float)
    windows = np.lib.stride_tricks.sliding_window_view(samples, MIN_STUCK_SAMPLES, axis=0)
    expected = np.pad(np.ptp(windows, axis=2) == 0, ((MIN_STUCK_SAMPLES - 1, 0), (0, 0)))
    expected[expected.all(axis=1)] = False
    detector, masks = StuckChannelDetector(3), []
    for block in np.split(samples, sorted(cuts)):
        mask = detector.find_stuck_samples(block)
        masks.append(np.zeros(block.shape, bool) if mask is None else mask)
    np.testing.assert_array_equal(np.vstack(masks), expected)


def test_spare_channels_predict_any_pattern_in_any_units():
    samples = create_mixture(4, 7)
    mask = np.random.default_rng(1).random(samples.shape) < 0.1
    mask[mask.sum(axis=1) > 2] = False
    predictor = ChannelPredictor(samples.mean(axis=0), np.cov(samples.T))
    imputed = predictor.impute_samples(np.where(mask, np.nan, samples), mask, 0.01)
    np.testing.assert_allclose(imputed, samples, rtol=1e-6)


def test_prediction_without_spare_channels_is_the_regression():
    samples = create_mixture(3, 3)
    standardized = (samples - samples.mean(axis=0)) / samples.std(axis=0)
    residual_sum = np.linalg.lstsq(standardized[:, 1:], standardized[:, 0])[1]
    predictor = ChannelPredictor(samples.mean(axis=0), np.cov(samples.T))
    residuals = predictor.compute_weights(np.array([True, False, False]))[1]
    assert residuals == pytest.approx(residual_sum / len(samples), rel=1e-4)
    mask = np.tile([True, False, False], (len(samples), 1))
    np.testing.assert_array_equal(
        predictor.impute_samples(samples, mask, residuals[0] / 2), samples
    )
