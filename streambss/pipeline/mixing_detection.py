"""Detection of whether the mixing is instantaneous or convolutive.

A real matrix puts each source into every channel in phase or in antiphase. At each frequency, the
phase difference between two channels is therefore positive as often as negative, whatever the
sources are. In a room it has the same sign in every frame: the coherence has an imaginary part.
"""

from typing import Literal, get_args

import numpy as np

from streambss._util.buffers import BlockBuffer
from streambss._util.state import Stateful
from streambss.block import Array
from streambss.room.features import select_microphones
from streambss.room.separator import MAX_MICROPHONES, check_samplerate

Mixing = Literal["instant", "room"]
MIXINGS: tuple[Mixing, ...] = get_args(Mixing)

FRAME_SECONDS = 0.032
# 2 s of frames are buffered, and the bins below 4 kHz, which hold most speech, are compared.
MAX_BUFFERED_FRAMES, BIN_COUNT = 64, 128
FRAMES_PER_DECISION = 8
# A frame is active at this multiple of the 10th percentile of power. Steady noise stays below it.
ACTIVE_POWER_RATIO = 2.5
# Active frames: the minimum that can show a room, and the number in one observation.
MIN_ACTIVE_FRAMES, OBSERVATION_FRAMES = 12, 44
# For a matrix, the imaginary coherence is 0 with a standard deviation of 0.4 at any frame count; in
# a room it grows with the count. The second threshold applies before an observation is complete.
MIN_ROOM_COHERENCE, MIN_EARLY_ROOM_COHERENCE = 1.7, 3.0
# Later observations use only onsets: bins at this multiple of their power in the last two frames.
# Otherwise two sustained notes of one pitch would eventually be classified as an echo.
ONSET_POWER_RATIO = 2.0
# Bins this far below the strongest hold mostly its spectral leakage, and are attenuated.
LEAKAGE_POWER_RATIO = 1e-5
# In standard errors: the cross-cumulant that shows a non-Gaussian source in stationary sound, and
# the onset coherence, pooled over all observations, that shows a room.
MIN_CUMULANT_SCORE, MIN_ONSET_SCORE = 6.0, 4.5
# The fraction of bins ignored in stationary sound: two tones of nearly one pitch look delayed too.
TONAL_BIN_FRACTION = 0.2
# A resonance fills this fraction of a bin's power from one direction. Two resonances are different
# sources if the cosine between their directions is below it; correlated noise has one direction.
MIN_RESONANCE_FRACTION = 0.95
# The DCT coefficients of a frame below 150 Hz. They hold mains hum, which is not a source.
HUM_COEFFICIENT_COUNT = 10


class MixingDetector(Stateful):
    """Detects "room" from about 1 s of sound, and "instant" from 2 to 3 s for each observation.

    Silence and a noise floor leave the mixing undecided for as long as they last. In noise, one
    observation can miss weak crosstalk, or a talker broadside to the array.

    Parameters
    ----------
    samplerate : float
        In hertz.
    channel_count : int
        Of more than 8 channels, 8 are used.
    max_observations : int
        The number of observations without a room after which the mixing is "instant".
    is_audio : bool
        False if the stream may also be sensor data, whose sources can be stationary and Gaussian.

    Examples
    --------
    >>> sources = np.random.default_rng(0).uniform(-1, 1, (40_000, 2))
    >>> detector = MixingDetector(16_000, 2)
    >>> detector.add_samples(sources @ [[1.0, 0.5], [0.7, -1.0]])
    >>> detector.mixing
    'instant'
    """

    transient_attributes = ("_channel_indices",)
    resizable_attributes = ("_frames", "_frame_powers")

    def __init__(
        self,
        samplerate: float,
        channel_count: int,
        max_observations: int = 1,
        *,
        is_audio: bool = True,
    ) -> None:
        self._is_audio = is_audio
        self.observation_count = 0
        self._max_observations, self._channel_count = max_observations, channel_count
        self._frame_length = max(round(FRAME_SECONDS * check_samplerate(samplerate)), 64)
        self._channel_indices = select_microphones(channel_count)
        used_count = len(self._channel_indices)
        self._buffer = BlockBuffer(FRAMES_PER_DECISION * self._frame_length, used_count)
        self._frames = np.zeros((0, self._frame_length, used_count))
        self._frame_powers = np.zeros((0, used_count))
        self._frame_count = 0  # Includes the frames of digital silence, which are not buffered.
        self._onset_score_sum = 0.0
        self._mixing_index = -1

    @property
    def mixing(self) -> Mixing | None:
        """The result, which is final, or None while undecided."""
        return None if self._mixing_index < 0 else MIXINGS[self._mixing_index]

    def add_samples(self, samples: Array) -> None:
        """Consume finite samples of shape (samples, channels), unless the result is known."""
        if self.mixing:
            return
        for rows in self._buffer.push_rows(samples[:, self._channel_indices]):
            if mixing := self._add_frames(
                rows.reshape(FRAMES_PER_DECISION, self._frame_length, -1)
            ):
                self._mixing_index = MIXINGS.index(mixing)
                return

    def estimate_mixing(self) -> Mixing:
        """Return the result or, while undecided, "room" only if the sound so far shows one."""
        if self.mixing or self.observation_count:
            return self.mixing or "instant"
        buffered = self._buffer.buffer.reshape(FRAMES_PER_DECISION, self._frame_length, -1)
        complete_count = self._buffer.row_count // self._frame_length
        frames, _, is_active = self._extend_frames(buffered[:complete_count])
        if is_active.sum() < MIN_ACTIVE_FRAMES:
            return "instant"
        return _classify_coherence(compute_imaginary_coherence(frames[is_active]))

    def _extend_frames(self, new_frames: Array) -> tuple[Array, Array, Array]:
        """Return the buffered and new frames without digital silence, their powers and activity."""
        new_frames = new_frames[(new_frames != new_frames[:, :1]).any(axis=(1, 2))]
        frames, filtered = np.concatenate([self._frames, new_frames]), _remove_hum(new_frames)
        powers = np.concatenate([self._frame_powers, np.einsum("ftc,ftc->fc", filtered, filtered)])
        if not len(frames):
            return frames, powers, np.zeros(0, bool)
        nonzero_powers = powers[:, powers.any(axis=0)]
        levels = (nonzero_powers / nonzero_powers.mean(axis=0)).sum(axis=1)
        return frames, powers, levels > ACTIVE_POWER_RATIO * np.quantile(levels, 0.1)

    def _add_frames(self, new_frames: Array) -> Mixing | None:
        frames, powers, is_active = self._extend_frames(new_frames)
        self._frames, self._frame_powers = frames, powers
        self._frame_count += len(new_frames)
        active_count = int(is_active.sum())
        if active_count >= OBSERVATION_FRAMES:
            self._frames, self._frame_powers, self._frame_count = frames[:0], powers[:0], 0
            return self._add_observation(frames[is_active])
        if (
            not self.observation_count
            and active_count >= MIN_ACTIVE_FRAMES
            and compute_imaginary_coherence(frames[is_active]) > MIN_EARLY_ROOM_COHERENCE
        ):
            return "room"
        if self._frame_count < MAX_BUFFERED_FRAMES:
            return None
        self._frames, self._frame_powers = frames[is_active], powers[is_active]
        self._frame_count = active_count
        return self._classify_stationary_frames(frames[~is_active])

    def _add_observation(self, frames: Array) -> Mixing | None:
        self.observation_count += 1
        if self.observation_count == 1 and compute_imaginary_coherence(frames) > MIN_ROOM_COHERENCE:
            return "room"
        self._onset_score_sum += compute_onset_coherence(frames)
        if self._onset_score_sum > MIN_ONSET_SCORE * self.observation_count**0.5:
            return "room"
        return "instant" if self.observation_count >= self._max_observations else None

    def _classify_stationary_frames(self, frames: Array) -> Mixing | None:
        """Return None for a noise floor, and otherwise the mixing of the stationary sources."""
        if len(frames) <= MAX_BUFFERED_FRAMES - OBSERVATION_FRAMES:
            return None
        # With more channels than a room supports, a sum of many sources is nearly Gaussian.
        if not (
            self._channel_count > MAX_MICROPHONES
            or _has_non_gaussian_source(frames)
            or (not self._is_audio and _has_distinct_resonances(frames))
        ):
            return None
        if self.observation_count:
            return "instant"
        return _classify_coherence(compute_imaginary_coherence(frames, TONAL_BIN_FRACTION))


def _classify_coherence(coherence: float) -> Mixing:
    return "room" if coherence > MIN_ROOM_COHERENCE else "instant"


def _standardize_channels(frames: Array) -> Array:
    frames = frames[..., frames.any(axis=(0, 1))]
    return np.asarray(frames / np.sqrt((frames**2).mean(axis=(0, 1))))


def _remove_hum(frames: Array) -> Array:
    length = frames.shape[1]
    phases = np.outer(np.arange(HUM_COEFFICIENT_COUNT), np.arange(length) + 0.5)
    basis = np.cos(np.pi / length * phases)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    frames = frames - frames[:, :1]
    return np.asarray(frames - basis.T @ (basis @ frames))


def compute_imaginary_coherence(frames: Array, ignored_fraction: float = 0) -> float:
    """Return the correlation between frames of the imaginary parts of the cross-spectra.

    `frames` has shape (frames, samples, channels). The `ignored_fraction` of the bins with the
    highest correlation is left out.
    """
    imaginary, _ = _compute_imaginary_cross_spectra(frames)
    # Products of two frames that are not adjacent. For a matrix, each has zero mean.
    products = imaginary.sum(axis=2) ** 2 - (imaginary**2).sum(axis=2)
    products -= 2 * (imaginary[..., 1:] * imaginary[..., :-1]).sum(axis=2)
    correlations = np.sort(products.sum(axis=1))[: round((1 - ignored_fraction) * len(products))]
    return float(4 * correlations.sum() / len(frames) / np.sqrt(len(products)))


def compute_onset_coherence(frames: Array) -> float:
    """Return the same correlation over the onset bins alone, in standard errors."""
    imaginary, power = _compute_imaginary_cross_spectra(frames)
    previous_power = np.maximum(np.roll(power, 1, axis=2), np.roll(power, 2, axis=2))
    onset_weights = (1 - ONSET_POWER_RATIO * previous_power / (power + 1e-100)).clip(0)
    weighted = (imaginary * onset_weights).reshape(-1, len(frames))
    products = np.triu(weighted.T @ weighted, 2)
    return float(products.sum() / np.sqrt((products**2).sum() + 0.01))


def _compute_imaginary_cross_spectra(frames: Array) -> tuple[Array, Array]:
    """Return the imaginary parts, (bins, channel pairs, frames), and power, (bins, 1, frames)."""
    differences = _standardize_channels(np.diff(frames, axis=1))
    frame_count, length, channel_count = differences.shape
    spectra = np.fft.rfft(differences * np.hanning(length)[:, None], axis=1)
    spectra = spectra[:, 2:BIN_COUNT].transpose(1, 2, 0)
    # Whitening with a real matrix keeps a real mixture real, and amplifies the smallest delay.
    covariance = (spectra @ spectra.conj().swapaxes(1, 2)).real / frame_count
    covariance = covariance + LEAKAGE_POWER_RATIO * covariance.max() * np.eye(channel_count)
    white = np.linalg.inv(np.linalg.cholesky(covariance)) @ spectra
    # Every frame gets equal weight, unless it is nearly empty in this bin.
    white /= np.sqrt((np.abs(white) ** 2).sum(axis=1, keepdims=True) + 0.01)
    first, second = np.triu_indices(channel_count, 1)
    imaginary = (white[:, first] * white[:, second].conj()).imag
    return imaginary, (np.abs(spectra) ** 2).sum(axis=1, keepdims=True)


def _has_distinct_resonances(frames: Array) -> bool:
    """Return whether two frequency bins are each dominated by one source, and by different ones."""
    samples = _standardize_channels(_remove_hum(frames))
    spectra = np.fft.rfft(samples * np.hanning(samples.shape[1])[:, None], axis=1).transpose(
        1, 2, 0
    )
    powers, directions = np.linalg.eigh(spectra @ spectra.conj().swapaxes(1, 2))
    is_dominated = powers[:, -1] > MIN_RESONANCE_FRACTION * powers.sum(axis=1)
    # A bin that is dominated by one channel alone holds that sensor's own noise.
    is_shared = (np.abs(directions[..., -1]) ** 2).max(axis=1) < MIN_RESONANCE_FRACTION
    principal = directions[is_dominated & is_shared, :, -1]
    return bool(np.abs(principal @ principal.conj().T).min(initial=1) < MIN_RESONANCE_FRACTION)


def _has_non_gaussian_source(frames: Array) -> bool:
    """Return whether any fourth-order cross-cumulant of two channels is significant."""
    samples = _standardize_channels(_remove_hum(frames))
    length = samples.shape[1]
    covariance = samples.swapaxes(1, 2) @ samples / length
    # Multiplying each frame's second moments by the previous frame's keeps the estimates unbiased.
    previous = np.roll(covariance, 1, axis=0)
    squares = samples**2
    cumulants_22 = squares.swapaxes(1, 2) @ squares / length - 2 * covariance * previous
    cumulants_22 -= np.einsum("tii,tjj->tij", covariance, previous)
    cumulants_31 = (squares * samples).swapaxes(1, 2) @ samples / length
    cumulants_31 -= 3 * np.einsum("tii,tij->tij", previous, covariance)
    is_off_diagonal = ~np.eye(samples.shape[2], dtype=bool)
    cumulants = np.stack([cumulants_22, cumulants_31], axis=1)[..., is_off_diagonal]
    standard_errors = cumulants.std(axis=0) / np.sqrt(len(frames))
    return bool((np.abs(cumulants.mean(axis=0)) > MIN_CUMULANT_SCORE * standard_errors).any())
