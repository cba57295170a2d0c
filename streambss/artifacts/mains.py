"""Mains hum: phase-stable spectral lines at 50 or 60 Hz and its harmonics, aliased ones too.

An adaptive canceller tracks each line's amplitude and phase in each channel. It is a notch filter
of the width that minimises the sum of the hum that remains and the signal that is lost.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from streambss._kernels.jit import jit_kernel
from streambss._util.state import Stateful
from streambss.artifacts.dsp import TINY
from streambss.artifacts.model import ArtifactModel, NotDetectedError
from streambss.artifacts.montage import Montage
from streambss.block import Array

NOMINAL_FREQUENCIES_HZ = 50, 60
# Grids stay within 0.2 Hz, and a recorder's clock adds some. The nearest musical note is 49.0 Hz.
MAX_DEVIATION_HZ = 0.5
# The drift that a notch tolerates beyond what the analysed frames show.
EXPECTED_DRIFT_HZ = 0.01
MAX_HARMONIC = 100
# An anti-aliasing filter passes few harmonics above the Nyquist frequency.
MAX_ALIASED_HARMONIC = 15
# A fundamental that is aliased to below this cannot be distinguished from a neural rhythm.
MIN_ALIASED_FUNDAMENTAL_HZ = 30
# The distances from a line between which the background is measured.
BACKGROUND_RANGE_HZ = 1.5, 5.0
# A line has this many times the power of the background in most frames: 6 dB.
MIN_PROMINENCE = 4.0
# The frequency of a line with this prominence is accurate to about 0.02 Hz.
MIN_REFINING_PROMINENCE = 50.0
# Over n frames, noise alone stays below a prominence of exp(CHANCE_EXPONENT / sqrt(n)).
CHANCE_EXPONENT = 6.0
# The squared change of a line's phasor from one second to the next, over the power of both. It
# is 1 for notes that are struck anew. The lower quantile allows for a recording of joined epochs.
MAX_PHASOR_CHANGE, PHASOR_CHANGE_QUANTILE = 0.12, 0.3
# The fraction of an aliased harmonic's power that is phase-locked to the fundamental. A neural
# rhythm at the same frequency is not.
MIN_PHASE_LOCKING = 0.4
# If more of the amplitude remains, the lines are at the level of the canceller's own leakage.
MAX_RESIDUAL_FRACTION = 0.65
# A line disturbs an analysis more than a notch does, so the hum that remains counts this many
# times.
HUM_WEIGHT = 4.0
CANDIDATE_WIDTHS_HZ = np.geomspace(0.25, 8, 16)
# The canceller clips its error at this multiple of the mean magnitude over ERROR_SCALE_SECONDS,
# so that a step or a spike does not make it ring.
MAX_ERROR_RATIO = 6.0
ERROR_SCALE_SECONDS = 0.25


@dataclass(frozen=True, eq=False)
class MainsModel(ArtifactModel):
    """The lines of mains hum.

    Attributes
    ----------
    harmonics : ndarray of int, shape (lines,)
        The nominal frequency of each line before aliasing, in hertz, which identifies it.
    frequencies : ndarray of shape (lines,)
        The observed frequencies, in hertz.
    widths : ndarray of shape (channels, lines)
        The notch widths at -3 dB, in hertz. A channel without the line has 0.
    initial_amplitudes : complex ndarray of shape (channels, lines)
        The canceller's state at the start of the first analysed frame.
    """

    harmonics: Array
    frequencies: Array
    widths: Array
    initial_amplitudes: Array

    @property
    def rank(self) -> int:
        return int(self.widths.any(axis=1).sum())


class HumCanceller(Stateful):
    """Estimates the hum in a stream causally, from first differences, which have no drift."""

    transient_attributes = ("_samplerate",)
    resizable_attributes = ("_harmonics", "_rotations", "_step_sizes", "amplitudes")

    def __init__(self, channel_count: int, samplerate: float) -> None:
        self._samplerate = samplerate
        self._harmonics, self._rotations = np.zeros(0, int), np.zeros(0, complex)
        self._step_sizes = np.zeros((channel_count, 0))
        self.amplitudes = np.zeros((channel_count, 0), complex)
        self._previous = np.full(channel_count, np.nan)
        self._error_scales = np.zeros(channel_count)

    def set_model(self, model: MainsModel, initial_amplitudes: Array | None = None) -> None:
        """Track the lines of `model`. By default, those that were tracked before continue."""
        if initial_amplitudes is None:
            initial_amplitudes = self.amplitudes @ (self._harmonics[:, None] == model.harmonics)
        self.amplitudes = np.ascontiguousarray(initial_amplitudes * (model.widths > 0))
        self._harmonics = model.harmonics
        self._rotations = np.exp(2j * np.pi * model.frequencies / self._samplerate)
        self._step_sizes = np.ascontiguousarray(2 * np.pi * model.widths / self._samplerate)

    def estimate_hum(self, samples: Array) -> Array:
        """Return the hum in the next `samples`, of shape (samples, channels). It is 0 at a NaN."""
        hum = np.zeros(samples.shape)
        _track_lines(
            np.ascontiguousarray(samples),
            self._rotations,
            self._step_sizes,
            min(1 / (ERROR_SCALE_SECONDS * self._samplerate), 1.0),
            self.amplitudes,
            self._previous,
            self._error_scales,
            hum,
        )
        return hum


@jit_kernel
def _track_lines(
    samples: Array,
    rotations: Array,
    step_sizes: Array,
    scale_step_size: float,
    amplitudes: Array,
    previous: Array,
    error_scales: Array,
    hum: Array,
) -> None:
    """Run the LMS recursion on the phasors `amplitudes`, whose real parts predict a difference."""
    line_count = len(rotations)
    integrators = np.empty(line_count, np.complex128)
    for line in range(line_count):
        integrators[line] = 1 / (1 - rotations[line].conjugate())
    for row in range(samples.shape[0]):
        for channel in range(samples.shape[1]):
            sample = samples[row, channel]
            error, loop_gain = sample - previous[channel], 1.0
            previous[channel] = sample
            for line in range(line_count):
                error -= amplitudes[channel, line].real
                loop_gain += step_sizes[channel, line] / 2
            if np.isnan(error):  # The phasors keep rotating through a gap.
                error = 0.0
            elif error_scales[channel] > 0:
                limit = MAX_ERROR_RATIO * error_scales[channel]
                error = min(max(error, -limit), limit)
                error_scales[channel] += scale_step_size * (abs(error) - error_scales[channel])
            else:
                error_scales[channel] = abs(error)
            total = 0.0
            for line in range(line_count):
                update = step_sizes[channel, line] * error / loop_gain
                amplitude = amplitudes[channel, line] + update
                total += (amplitude * integrators[line]).real
                amplitudes[channel, line] = amplitude * rotations[line]
            if not np.isnan(sample):
                hum[row, channel] = total


def subtract_hum(model: MainsModel, frames: Array, samplerate: float) -> Array:
    """Return `frames`, of shape (frames, samples, channels), without the hum of `model`."""
    cleaned = np.empty_like(frames)
    for index, frame in enumerate(frames):
        canceller = HumCanceller(frames.shape[2], samplerate)
        canceller.set_model(model, _estimate_amplitudes(frame, model.frequencies, samplerate))
        cleaned[index] = frame - canceller.estimate_hum(frame)
    return cleaned


def subtract_decimated_hum(model: MainsModel, samples: Array, samplerate: float) -> Array:
    """Return decimated `samples` without the lines that have folded to above 20 Hz."""
    frequencies = _fold_frequencies(model.frequencies, samplerate)
    is_used = (frequencies > 20) & (frequencies < samplerate / 2 - 1)
    folded = replace(
        model,
        harmonics=model.harmonics[is_used],
        frequencies=frequencies[is_used],
        widths=model.widths[:, is_used],
    )
    return np.asarray(subtract_hum(folded, samples[None], samplerate)[0])


def detect_mains(frames: Array, samplerate: float, montage: Montage) -> tuple[MainsModel, Array]:
    """Return the model of the hum in (frames, samples, channels), and the frames without it."""
    spectra = _Spectra(frames, samplerate)
    lines: dict[int, float] = {}
    reason = "no spectral line at 50 or 60 Hz or a harmonic is 6 dB above the background"
    for nominal_hz in NOMINAL_FREQUENCIES_HZ:
        try:
            found = _find_lines(frames, spectra, nominal_hz)
        except NotDetectedError as error:
            reason = str(error)
            continue
        # 300 Hz is a harmonic of both, and an alias can coincide with another line.
        for harmonic, frequency in found.items():
            if all(abs(frequency - other) > 1 for other in lines.values()):
                lines[harmonic] = frequency
    frequencies = np.array(list(lines.values()))
    widths = np.zeros((frames.shape[2], len(lines)))
    for index, frequency in enumerate(lines.values()):
        widths[:, index] = _select_widths(spectra, frequency)
    if not widths[montage.is_writable].any():
        raise NotDetectedError(reason)
    prominence = spectra.compute_prominences(frequencies).max()
    listed = [f"{frequency:.0f}" for frequency in frequencies]
    text = ", ".join(listed) if len(listed) <= 6 else f"{len(listed)} lines up to {listed[-1]}"
    reason = f"hum at {text} Hz, up to {10 * np.log10(prominence):.0f} dB above the background"
    amplitudes = _estimate_amplitudes(frames[0, ::-1], frequencies, samplerate)
    model = MainsModel(reason, np.nan, np.array(list(lines)), frequencies, widths, amplitudes)
    model = replace(model, initial_amplitudes=_track_backwards(model, frames[0], samplerate))
    cleaned = subtract_hum(model, frames, samplerate)
    residual_fraction = _measure_residual(frequencies, frames, cleaned, samplerate, montage)
    if residual_fraction > MAX_RESIDUAL_FRACTION:
        raise NotDetectedError(f"the line at {listed[0]} Hz is too weak to be removed")
    return replace(model, residual_fraction=residual_fraction), cleaned


def _track_backwards(model: MainsModel, frame: Array, samplerate: float) -> Array:
    """Return the amplitudes at the start of `frame`, from a `model` that starts at its end."""
    canceller = HumCanceller(frame.shape[1], samplerate)
    canceller.set_model(model, model.initial_amplitudes)
    canceller.estimate_hum(frame[::-1])
    # Reversing time conjugates a phasor, and negates a difference.
    return np.asarray(-canceller.amplitudes.conj())


def _measure_residual(
    frequencies: Array, before: Array, after: Array, samplerate: float, montage: Montage
) -> float:
    """Return the fraction of the lines' amplitude in the frames `before` that is left `after`."""
    step = max(len(before) // 8, 1)
    spectra = [_Spectra(frames[::step], samplerate) for frames in (before, after)]
    backgrounds, excesses = np.zeros(before.shape[2]), np.zeros((2, before.shape[2]))
    for frequency in frequencies:
        is_near = np.abs(spectra[0].frequencies - frequency) < BACKGROUND_RANGE_HZ[0]
        background = spectra[0].compute_background(spectra[0].mean_powers, frequency)
        excesses += [np.sum(each.mean_powers[is_near] - background, axis=0) for each in spectra]
        backgrounds += background
    weights = montage.is_writable / montage.compute_type_scales(backgrounds) ** 2
    excess_before, excess_after = excesses.clip(0) @ weights
    return float(np.sqrt(excess_after / excess_before)) if excess_before > 0 else 1.0


class _Spectra:
    """The mean and the median over frames of Hann periodograms, of shape (bins, channels)."""

    def __init__(self, frames: Array, samplerate: float) -> None:
        self.samplerate, self.frame_count = samplerate, len(frames)
        self.window = scipy.signal.get_window("hann", frames.shape[1])
        frequencies = np.fft.rfftfreq(frames.shape[1], 1 / samplerate)
        self.frequencies = frequencies[frequencies < 61 * MAX_HARMONIC]
        powers = np.array([self.compute_periodogram(frame) for frame in frames])
        # The floor is for noiseless signals, whose other bins hold only rounding errors.
        powers += 1e-10 * powers.max(axis=1, keepdims=True) + TINY
        self.mean_powers, self.median_powers = powers.mean(axis=0), np.median(powers, axis=0)

    def compute_periodogram(self, frame: Array) -> Array:
        spectrum = scipy.fft.rfft((frame - frame.mean(axis=0)) * self.window[:, None], axis=0)
        spectrum = spectrum[: len(self.frequencies)]
        return np.asarray(spectrum.real**2 + spectrum.imag**2)

    def select_bins(self, low_hz: float, high_hz: float) -> slice:
        return slice(*np.searchsorted(self.frequencies, [low_hz, high_hz]))

    def compute_background(self, powers: Array, frequency: float) -> Array:
        """Return the level of `powers` on the higher side of a line, as at a filter's edge."""
        near, far = BACKGROUND_RANGE_HZ
        sides = (frequency - far, frequency - near), (frequency + near, frequency + far)
        bands = [powers[self.select_bins(*side)] for side in sides]
        return np.asarray(np.max([np.median(band, axis=0) for band in bands if len(band)], axis=0))

    def compute_prominences(self, frequencies: Array, tolerance_hz: float = 0) -> Array:
        """Return the peak power at each frequency over its background, as (lines, channels)."""
        radius = tolerance_hz + 0.51 * self.frequencies[1]
        return np.array(
            [
                self.median_powers[self.select_bins(each - radius, each + radius)].max(axis=0)
                / self.compute_background(self.median_powers, each)
                for each in frequencies
            ]
        )

    def refine_frequency(self, frequency: float, tolerance_hz: float, channel: int) -> float:
        """Return the centroid of the highest peak of `channel` near `frequency`."""
        radius = tolerance_hz + self.frequencies[1]
        bins = self.select_bins(frequency - radius, frequency + radius)
        peak = bins.start + self.median_powers[bins, channel].argmax()
        lobe = slice(max(peak - 2, 0), peak + 3)
        background = self.compute_background(self.mean_powers, frequency)[channel]
        excess = (self.mean_powers[lobe, channel] - background).clip(TINY)
        return float(np.average(self.frequencies[lobe], weights=excess))


def _fold_frequencies(frequencies: Array, samplerate: float) -> Array:
    """Return the frequencies at which tones appear after sampling."""
    return np.asarray(np.abs((frequencies + samplerate / 2) % samplerate - samplerate / 2))


def _find_lines(frames: Array, spectra: _Spectra, nominal_hz: int) -> dict[int, float]:
    """Return the observed frequency of each line of one grid, by its nominal frequency."""
    samplerate, nyquist_hz = spectra.samplerate, spectra.samplerate / 2
    numbers = np.arange(1, MAX_HARMONIC + 1)
    numbers = numbers[(numbers * nominal_hz < nyquist_hz) | (numbers <= MAX_ALIASED_HARMONIC)]
    folded = _fold_frequencies(numbers * nominal_hz, samplerate)
    is_resolved = (folded > BACKGROUND_RANGE_HZ[1]) & (folded < nyquist_hz - 1)
    is_direct = numbers * nominal_hz < nyquist_hz
    is_direct[0] = folded[0] > MIN_ALIASED_FUNDAMENTAL_HZ
    min_prominence = max(MIN_PROMINENCE, np.exp(CHANCE_EXPONENT / np.sqrt(spectra.frame_count)))
    # The frequency is measured on the lowest lines. Rectified mains starts at the second harmonic,
    # and the hum of a transformer or a dimmer at the third.
    anchors = numbers[is_resolved & is_direct & (numbers <= 3)]
    if not len(anchors):
        return {}
    prominences = spectra.compute_prominences(folded[anchors - 1], MAX_DEVIATION_HZ)
    if prominences.max() < min_prominence:
        return {}
    row, channel = divmod(int(prominences.argmax()), prominences.shape[1])
    anchor = anchors[row]
    observed_hz = spectra.refine_frequency(folded[anchor - 1], anchor * MAX_DEVIATION_HZ, channel)
    fundamental_hz = observed_hz / anchor if nominal_hz < nyquist_hz else samplerate - observed_hz
    if abs(fundamental_hz - nominal_hz) > MAX_DEVIATION_HZ:
        raise NotDetectedError(f"the line at {observed_hz:.1f} Hz is not at a mains frequency")
    phasors = _demodulate_seconds(frames, observed_hz, samplerate)[..., channel]
    # The background adds a change that falls with the prominence.
    if _measure_phasor_change(phasors) > MAX_PHASOR_CHANGE + 3 / prominences.max():
        raise NotDetectedError(f"the line at {observed_hz:.1f} Hz has no stable phase")

    lines = {}
    for number in numbers[is_resolved].tolist():
        frequency = float(_fold_frequencies(number * np.array(fundamental_hz), samplerate))
        prominences = spectra.compute_prominences(np.array([frequency]))[0]
        # Fewer frequencies are tried than for the anchor, and a false line costs little.
        if number != anchor and prominences.max() < max(MIN_PROMINENCE, np.sqrt(min_prominence)):
            continue
        channel = int(prominences.argmax())
        if not is_direct[number - 1]:
            reference = _demodulate_seconds(frames, anchor * fundamental_hz, samplerate)
            harmonic = _demodulate_seconds(frames, number * fundamental_hz, samplerate)
            if not _is_phase_locked(harmonic[..., channel], number, reference, anchor):
                continue
        elif number > anchor and prominences.max() > MIN_REFINING_PROMINENCE:
            # The error of the fundamental grows with the number, so each strong line corrects it.
            fundamental_hz = spectra.refine_frequency(frequency, 0, channel) / number
            frequency = number * fundamental_hz
        lines[number * nominal_hz] = frequency
    # A single tone at the third harmonic has some other source.
    return {} if anchor == 3 and len(lines) == 1 else lines


def _demodulate_seconds(frames: Array, frequency: float, samplerate: float) -> Array:
    """Return the phasor at `frequency` in each third of each frame, as (frames, 3, channels)."""
    length = frames.shape[1] // 3
    carrier = np.exp(-2j * np.pi * frequency / samplerate * np.arange(3 * length)).reshape(3, 1, -1)
    carrier = carrier * scipy.signal.get_window("hann", length)
    thirds = (frames[:, : 3 * length] - frames[:, :1]).reshape(len(frames), 3, length, -1)
    return np.asarray(carrier.real @ thirds + 1j * (carrier.imag @ thirds))[:, :, 0]


def _measure_phasor_change(phasors: Array) -> float:
    powers = np.abs(phasors) ** 2
    changes = np.abs(np.diff(phasors)) ** 2 / (powers[:, 1:] + powers[:, :-1] + TINY)
    return float(np.quantile(changes, PHASOR_CHANGE_QUANTILE))


def _is_phase_locked(harmonic: Array, number: int, reference: Array, anchor: int) -> bool:
    """Return whether the phasors of harmonic `number` follow those of harmonic `anchor`."""
    channel = np.median(np.abs(reference), axis=(0, 1)).argmax()
    differences = anchor * np.angle(harmonic) - number * np.angle(reference[..., channel])
    locking = abs(np.mean(np.exp(1j * differences))) ** 2
    # By chance, n times this statistic has a unit exponential distribution.
    return bool(locking > max(MIN_PHASE_LOCKING, 7 / differences.size))


def _select_widths(spectra: _Spectra, frequency: float) -> Array:
    """Return each channel's notch width with the least squared error, or 0 if none reduces it."""
    bins = spectra.select_bins(
        frequency - BACKGROUND_RANGE_HZ[1], frequency + BACKGROUND_RANGE_HZ[1]
    )
    background = spectra.compute_background(spectra.mean_powers, frequency)
    excess = spectra.mean_powers[bins] - background
    offsets = spectra.frequencies[bins] - frequency
    total = excess[np.abs(offsets) < BACKGROUND_RANGE_HZ[0]].sum(axis=0)
    # The analysis window widens even a pure tone, which a notch of any width removes.
    times = np.arange(len(spectra.window))[:, None] / spectra.samplerate
    tone = spectra.compute_periodogram(np.cos(2 * np.pi * frequency * times))[bins]
    sidebands = excess - total * tone / tone.sum()
    half_widths = CANDIDATE_WIDTHS_HZ[:, None] / 2
    responses = offsets**2 / (offsets**2 + half_widths**2)
    # Sidebands count only as far as they exceed the sampling error of the periodograms.
    variances = background * (background + 2 * excess.clip(0)) / spectra.frame_count
    remaining = (responses @ sidebands - np.sqrt(responses**2 @ variances)).clip(0)
    remaining += total * EXPECTED_DRIFT_HZ**2 / (EXPECTED_DRIFT_HZ**2 + half_widths**2)
    errors = remaining + background * np.pi * half_widths / spectra.frequencies[1] / HUM_WEIGHT
    return np.where(errors.min(axis=0) < total, CANDIDATE_WIDTHS_HZ[errors.argmin(axis=0)], 0)


def _estimate_amplitudes(frame: Array, frequencies: Array, samplerate: float) -> Array:
    """Return the phasors of the differences at the start of `frame`, as (channels, lines)."""
    differences = np.nan_to_num(np.diff(frame[: round(samplerate / 2) + 1], axis=0))
    window = scipy.signal.get_window("hann", len(differences))
    phases = 2 * np.pi / samplerate * np.outer(np.arange(1, len(differences) + 1), frequencies)
    return np.asarray((differences.T * (2 * window / window.sum())) @ np.exp(-1j * phases))
