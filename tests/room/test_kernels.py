"""Each compiled kernel of the room model against a numpy reference of its equations."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from scipy import ndimage

from streambss._kernels.simd_tiles import F32, TILE_BINS
from streambss.room import activity, cacgmm, direct_path, wiener
from streambss.room.covariance_update import update_covariance
from streambss.room.features import compute_directions
from streambss.room.hermitian import pack_matrices, unpack_matrices

FRAME_COUNT = 5
TILE_COUNT = 2
SOURCE_COUNT = 3


def draw_complex_noise(rng, *shape):
    return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def conjugate_transpose(matrices):
    return matrices.conj().swapaxes(-1, -2)


def draw_covariances(rng, size, *shape):
    factor = draw_complex_noise(rng, *shape, TILE_BINS, size, 2 * size)
    return factor @ conjugate_transpose(factor) / size**2


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-4 * np.abs(expected).max())


class RandomInputs:
    """Random kernel inputs. `z` and `r` are the directions and covariances as complex arrays."""

    def __init__(self, microphone_count):
        self.rng = rng = np.random.default_rng(microphone_count)
        shape = FRAME_COUNT, microphone_count, TILE_COUNT * TILE_BINS
        self.spectra = draw_complex_noise(rng, *shape).astype(np.complex64)
        self.directions, self.power = compute_directions(
            self.spectra, np.arange(microphone_count), TILE_COUNT
        )
        vectors = self.directions[:, :, 0] + 1j * self.directions[:, :, 1]
        self.z = np.moveaxis(vectors, 2, -1).astype(complex)
        self.r = draw_covariances(rng, microphone_count, SOURCE_COUNT, TILE_COUNT)
        self.covariances = pack_matrices(self.r)
        precisions = cacgmm.compute_precisions(self.covariances)
        self.likelihoods = cacgmm.compute_likelihoods(self.directions, precisions)
        self.bin_weights = rng.random((FRAME_COUNT, TILE_COUNT, TILE_BINS), F32)
        self.weights = rng.dirichlet(np.ones(SOURCE_COUNT), FRAME_COUNT).astype(F32)

    def compute_posterior(self, prior):
        """Return (frames, tiles, sources, TILE_BINS), from a prior of (frames, tiles, sources)."""
        joint = self.likelihoods * prior[..., None]
        return joint / joint.sum(axis=2, keepdims=True)


@pytest.fixture(params=[2, 5])
def microphone_count(request):
    return request.param


@pytest.fixture
def inputs(microphone_count):
    return RandomInputs(microphone_count)


def test_directions_and_power_reconstruct_spectra(inputs):
    reconstructed = np.moveaxis(inputs.z * np.sqrt(inputs.power)[..., None], -1, 1)
    assert_close(reconstructed.reshape(inputs.spectra.shape), inputs.spectra)
    assert_close(np.linalg.norm(inputs.z, axis=-1), 1)
    truncated = np.ascontiguousarray(inputs.spectra[..., :100])
    directions, power = compute_directions(truncated, np.array([1]), 1)
    assert_close(power[:, 0, :100], np.abs(truncated[:, 1]) ** 2)
    assert not directions[..., 100:].any()


def test_precisions_are_inverses_with_unit_determinant(inputs, microphone_count):
    scale = np.linalg.det(inputs.r)[..., None, None] ** (1 / microphone_count)
    precisions = cacgmm.compute_precisions(inputs.covariances)
    assert_close(unpack_matrices(precisions), np.linalg.inv(inputs.r) * scale)


def test_likelihoods_match_angular_central_gaussian(inputs, microphone_count):
    z, r = inputs.z, inputs.r
    quadratic_form = np.einsum("tbfi,kbfij,tbfj->tbkf", z.conj(), np.linalg.inv(r), z).real
    density = 1 / np.linalg.det(r).real.swapaxes(0, 1) / quadratic_form**microphone_count
    tempered = density ** (min(microphone_count, cacgmm.MAX_LIKELIHOOD_EXPONENT) / microphone_count)
    assert_close(inputs.likelihoods, tempered / tempered.max(axis=2, keepdims=True))


def test_mixture_weights_match_em_steps(inputs):
    presence = inputs.rng.uniform(0.2, 1, inputs.weights.shape).astype(F32)
    expected = inputs.weights
    for _ in range(2):
        posterior = inputs.compute_posterior(expected[:, None]) * inputs.bin_weights[:, :, None]
        expected = posterior.sum(axis=(1, 3)) ** cacgmm.SPARSITY_EXPONENT * presence
        expected /= expected.sum(axis=1, keepdims=True)
    weights = cacgmm.estimate_mixture_weights(
        inputs.likelihoods, inputs.bin_weights, inputs.weights, presence, 2
    )
    assert_close(weights, expected)


def test_scatter_is_posterior_weighted_sum_of_outer_products(inputs):
    posterior = inputs.compute_posterior(inputs.weights[:, None]) * inputs.bin_weights[:, :, None]
    expected = np.einsum("tbkf,tbfi,tbfj->kbfij", posterior, inputs.z, inputs.z.conj())
    scatter = cacgmm.compute_scatter(
        inputs.directions, inputs.likelihoods, inputs.weights, inputs.bin_weights
    )
    assert_close(unpack_matrices(scatter), expected)


def test_activity_onset_weights_compare_power_with_running_average(inputs):
    recent_power = np.ones((TILE_COUNT, TILE_BINS))
    weights = activity._compute_onset_weights(inputs.power, recent_power.copy(), 0.6)
    expected = []
    for power in inputs.power:
        expected.append((1 - activity.ONSET_POWER_FACTOR * recent_power / power).clip(0))
        recent_power = 0.6 * recent_power + 0.4 * power
    assert_close(weights, expected)


def test_presence_follows_onset_envelopes():
    strengths = np.array([[1, 0], [0, 0.02], [0, 0], [0, 900]], F32)
    evidence = activity._follow_envelopes(strengths, np.array([3, 1]), np.zeros(4), 0.5)
    expected = np.array([[1, 0], [1, 0.3], [1, 0.3], [0, 1]])
    assert_close(activity.compute_presence(evidence), expected)


def iter_reference_frames(inputs, noise_power, reverb_weight, decay):
    """Yield each frame's variances v, inv(S), and ``y = inv(S) z``."""
    frame_prior = inputs.weights[:, None]
    prior = frame_prior
    for _ in range(2):
        tile_mean = inputs.compute_posterior(prior).mean(axis=3)
        prior = wiener.TILE_FRACTION * tile_mean + (1 - wiener.TILE_FRACTION) * frame_prior
    initial = (1 - wiener.PRIOR_FRACTION) * inputs.compute_posterior(prior)
    initial += wiener.PRIOR_FRACTION * prior[..., None]
    recent_power = 0
    for v, z, power in zip(initial.swapaxes(1, 2), inputs.z, inputs.power, strict=True):
        v = v + reverb_weight * np.minimum(recent_power / power, 100)
        noise = (noise_power / power)[..., None, None] * np.eye(z.shape[-1]) / z.shape[-1]
        for step in range(wiener.VARIANCE_STEP_COUNT + 1):
            inverse = np.linalg.inv(np.einsum("kbf,kbfij->bfij", v, inputs.r) + noise)
            y = np.einsum("bfij,bfj->bfi", inverse, z)
            if step < wiener.VARIANCE_STEP_COUNT:
                v = v * np.einsum("bfi,kbfij,bfj->kbf", y.conj(), inputs.r, y).real
                v /= np.einsum("kbfij,bfji->kbf", inputs.r, inverse).real
                v = ndimage.uniform_filter1d(v * power, 5) / power
        recent_power = decay * recent_power + (1 - decay) * v * power
        yield v, inverse, y


def run_filter_and_reference(inputs, reverb_weight, routing=None):
    """Return the kernel's estimate and the reference's v, inv(S) and y. One tile has noise."""
    noise = SimpleNamespace(power=inputs.power[0] * [[0], [0.3]], residual_gain=0.0)
    hop_seconds = 0.1
    estimate = wiener.filter_frames(
        inputs.directions,
        inputs.power,
        noise,
        inputs.covariances,
        activity.Activity(inputs.likelihoods, np.ones_like(inputs.weights), inputs.weights),
        np.zeros((SOURCE_COUNT, TILE_COUNT, TILE_BINS)),
        hop_seconds,
        routing,
    )
    decay = np.exp(-hop_seconds / wiener.RECENT_POWER_SECONDS)
    frames = iter_reference_frames(inputs, noise.power, reverb_weight, decay)
    return estimate, *map(np.array, zip(*frames, strict=True))


def test_learning_statistics_match_likelihood_gradient(inputs):
    estimate, v, inverse, y = run_filter_and_reference(inputs, wiener.LEARNING_REVERB_WEIGHT)
    assert_close(estimate.variances, v)
    v = v * (inputs.weights / wiener.RELIABLE_MIXTURE_WEIGHT).clip(max=1)[..., None, None] ** 2
    observed = np.einsum("tkbf,tbfi,tbfj->kbfij", v, y, y.conj())
    assert_close(unpack_matrices(estimate.observed), observed)
    assert_close(unpack_matrices(estimate.expected), np.einsum("tkbf,tbfij->kbfij", v, inverse))


def test_outputs_match_multichannel_wiener_filter(inputs):
    membership = np.array([[True, False, True], [False, True, False]])
    estimate, v, inverse, y = run_filter_and_reference(
        inputs, wiener.SEPARATION_REVERB_WEIGHT, wiener.OutputRouting(membership, np.array([0, 1]))
    )
    assert_close(estimate.variances, v)
    for n, is_member in enumerate(membership):
        covariance = np.einsum("tkbf,kbfij->tbfij", v[:, is_member], inputs.r[is_member])
        image = (covariance[..., n, :] * y).sum(axis=-1) * np.sqrt(inputs.power)
        assert_close(estimate.spectra[:, n], image.reshape(FRAME_COUNT, -1))
        error = (covariance - covariance @ inverse @ covariance)[..., n, n].real * inputs.power
        assert_close(estimate.error_power[:, n], error.sum(axis=(1, 2)))


def test_covariance_update_matches_formula_and_has_fixed_point(microphone_count):
    r, a, b = draw_covariances(np.random.default_rng(0), microphone_count, 3, TILE_COUNT)
    prior = 0.6 * r + 0.4 * ndimage.uniform_filter1d(r, 5, axis=1)
    t = np.linalg.cholesky(r) @ np.linalg.inv(np.linalg.cholesky(r @ b @ r + 3 * r))
    updated = update_covariance(*map(pack_matrices, (r, a, b)), 3.0, 0.4)
    assert_close(unpack_matrices(updated), t @ (r @ a @ r + 3 * prior) @ conjugate_transpose(t))
    assert_close(unpack_matrices(update_covariance(*map(pack_matrices, (r, a, a)), 3.0, 0.0)), r)


def test_direct_path_model_recovers_delays_and_distinguishes_positions(microphone_count):
    matrix_shape = microphone_count, microphone_count
    frame_samples = 512
    delay_samples = np.outer([0.5, 0.5, -2], np.arange(microphone_count))
    bins = np.arange(2 * TILE_BINS)[:, None]
    steering = np.exp(-2j * np.pi * delay_samples[:, None] * bins / frame_samples)
    scatter = 20 * steering[..., None] * steering[..., None, :].conj() / microphone_count
    model = direct_path.fit_model(pack_matrices(scatter.reshape(3, 2, TILE_BINS, *matrix_shape)))
    assert_close(np.diff(model.delays) * frame_samples / (2 * np.pi), -np.diff(delay_samples))
    covariances = unpack_matrices(model.compute_covariances(8)).reshape(3, -1, *matrix_shape)
    np.testing.assert_allclose(covariances[:, ::8], scatter / 20, atol=0.01)
    distances = model.compute_distances()
    assert distances[0, 1] < 0.01 < 0.8 < distances[0, 2]


@pytest.mark.skipif(numba.config.DISABLE_JIT, reason="the JIT is already disabled")
def test_kernels_pass_with_jit_disabled():
    """This also checks the bounds of every index."""
    test_paths = [__file__, str(Path(__file__).parents[1] / "audio" / "test_stft.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *test_paths]
    subprocess.run(command, check=True, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
