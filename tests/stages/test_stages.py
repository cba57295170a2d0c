"""The stages and their kernels, against plain numpy."""

import os
import subprocess
import sys

import numpy as np
import pytest

import streambss as bss
from benchmarks import scenes
from streambss.stages import screening
from streambss.stages.change import ChangeDetector
from streambss.stages.limiter import MIN_CEILING, Limiter
from streambss.stages.reservoir import SegmentReservoir
from streambss.stages.scheduler import SolveScheduler
from streambss.stages.transform import LinearTransform
from streambss.stages.windows import Window


@pytest.fixture
def rng():
    return np.random.default_rng(3)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_covariance_matches_numpy(rng, offset):
    samples, stage = (
        rng.uniform(size=(8192, 5)) @ rng.normal(size=(5, 5)) + offset,
        bss.Covariance(),
    )
    stage.process(samples)
    np.testing.assert_allclose(stage.matrix, np.cov(samples.T, bias=True), atol=1e-8)
    np.testing.assert_allclose(stage.mean, samples.mean(axis=0))


def test_old_samples_have_half_weight_after_a_half_life(rng):
    stage = bss.Covariance(half_life=8192)
    stage.process(np.vstack([rng.normal(size=(102_400, 2)), 2 * rng.normal(size=(8192, 2))]))
    np.testing.assert_allclose(stage.matrix.diagonal(), 2.5, rtol=0.1)


def test_whitened_outputs_are_white_and_continuous(rng):
    samples = rng.uniform(size=(40_000, 4)) @ scenes.rotation(rng, 4)
    blocks = list(bss.whiten(scenes.iter_chunks(samples)))[4:]
    np.testing.assert_allclose(np.cov(np.concatenate(blocks).T), np.eye(4), atol=0.05)
    assert np.abs(np.diff([block.unmixing for block in blocks], axis=0)).max() < 0.2


@pytest.mark.parametrize("shape", [(2, 2), (3, 9), (16, 16), (5, 70)])
@pytest.mark.parametrize(("offset", "is_silence"), [(0, True), (0.3, False), (1e3, True)])
def test_transform_matches_numpy(rng, shape, offset, is_silence):
    unmixing, mean = rng.normal(size=shape), np.full(shape[1], offset + 1e-9)
    samples = rng.normal(size=(1003, shape[1])) + mean
    samples[7] = 0
    expected = (samples - mean) @ unmixing.T
    expected[7] *= not is_silence
    np.testing.assert_allclose(
        LinearTransform(unmixing, mean).compute_outputs(samples, True), expected, atol=1e-9
    )


@pytest.mark.parametrize(
    ("index", "value", "expected"),
    [
        (np.s_[:0], 0, (False, False, False)),
        (np.s_[:, 100:140], 0.1, (True, False, False)),
        (np.s_[1, 100:300:9], 1.2, (False, True, False)),
        (np.s_[2, 77], 20, (False, False, True)),
    ],
)
def test_scan_detects_silence_clipping_and_outliers(rng, index, value, expected):
    samples, extremes = rng.uniform(-1, 1, (3, 1500)), np.empty((3, 2))
    samples[index] = value
    assert screening.scan_window(samples, extremes) == expected
    np.testing.assert_array_equal(extremes.T, [samples.min(axis=1), samples.max(axis=1)])


def test_screener_drops_only_the_invalid_rows(rng):
    samples = rng.uniform(-1, 1, (3, 2000))
    samples[0, 50], samples[:, 300:400], samples[:, 900] = 40, 0, [30, -50, 20]
    kept, _ = screening.SampleScreener(3).screen_samples(samples)
    np.testing.assert_array_equal(kept, np.delete(samples, np.r_[50, 300:400, 900], axis=1))


@pytest.mark.parametrize("std", [30, 3000])
def test_quantization_step_is_estimated(rng, std):
    values = rng.normal(0, std, (3, 512))
    values[0], values[2] = 0.195 * np.rint(values[0]) + 0.3, values[2] > 0
    np.testing.assert_allclose(screening.estimate_quantization_steps(values), [0.195, 0, np.nan])


def test_reservoir_is_bounded_and_spans_the_stream():
    reservoir = SegmentReservoir()
    for start in range(0, 409_600, 4096):
        reservoir.add_window(Window(np.tile(np.arange(start, start + 4096.0), (2, 1))), start, 8192)
    indices = reservoir.concatenate_samples()[0]
    assert len(indices) == 8192
    assert np.histogram(indices, 4, (0, 409_600))[0].min() >= 1024


def test_probe_detects_a_rotation_and_a_change_of_level(rng):
    detector = ChangeDetector(
        bss.Separator().fit(rng.uniform(size=(9000, 2))).refiner.outputs.estimate
    )

    def run_probe(matrix):
        return detector.is_stationary(matrix @ rng.uniform(-1, 1, (2, 4096)) * 3**0.5, np.ones(2))

    run_probe(np.eye(2))
    matrices = np.eye(2), 2 * np.eye(2), np.eye(2), np.array([[1, 1], [-1, 1]]) / 2**0.5
    assert list(map(run_probe, matrices)) == [True, False, True, False]


def test_limiter_bounds_an_onset_and_learns_a_peak(rng):
    limiter, outputs = Limiter(2), rng.normal(size=(2000, 2))
    outputs[100, 0], outputs[1500:, 1] = 100, 1000 * outputs[1500:, 1]
    limiter.limit_outputs(limited := outputs.copy(), np.inf)
    assert np.abs(limited).max() <= MIN_CEILING
    np.testing.assert_array_equal(limited[:100], outputs[:100])
    limiter.learn_peaks(outputs.T)
    np.testing.assert_allclose(limiter.ceilings, [300, MIN_CEILING])


def test_solver_steps_are_spread_over_the_stream(rng, monkeypatch):
    indices, run_step = [], SolveScheduler.run_step

    def record_step(scheduler, outputs):
        indices.append(scheduler.job.due_index)
        return run_step(scheduler, outputs)

    monkeypatch.setattr(SolveScheduler, "run_step", record_step)
    bss.Separator().partial_fit(
        scenes.mix_sources(rng, scenes.sources(rng, ["laplace"] * 8, 40_000))[0]
    )
    late_indices = np.array(indices)[np.array(indices) > 4096]
    assert len(late_indices) > 15
    assert np.bincount(late_indices // 256).max() <= 20


def test_core_runs_with_the_jit_disabled():
    code = """
import numpy as np, streambss as bss
rng = np.random.default_rng(0)
mixing = np.array([[1, 0.5], [0.7, -1]])
samples = np.c_[rng.uniform(-1, 1, 600) * 3**0.5, rng.laplace(size=600) / 2**0.5] @ mixing.T
for learn in bss.Separator.fit, bss.Separator.partial_fit:
    separator = learn(bss.Separator(), samples)
    assert bss.metrics.isi(separator.components_ @ mixing) < -15
    assert np.allclose(separator.transform(samples), (samples - separator.mean_) @
    separator.components_.T)
"""
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}
    )
