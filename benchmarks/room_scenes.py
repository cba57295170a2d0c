"""Scenes of conversation and of simultaneous speech, in measured and simulated rooms.

A seed determines the room, the positions, the talkers and the turns. An even seed uses the measured
office if its three source positions suffice. Impulse responses have the shape (sources, head
positions, microphones, taps).
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import soundfile
from scipy import ndimage, signal
from scipy.optimize import linear_sum_assignment

from benchmarks import scenes
from streambss import metrics

RATE = 16_000
# The CMU ARCTIC talkers appear only from this seed on.
FIRST_ARCTIC_SEED = 3000
# No seed from this one on was used for tuning.
FIRST_HELD_OUT_SEED = 5000
# A swaying head passes through this many positions on a circle.
SWAY_POSITION_COUNT = 6


@dataclass
class Scene:
    """A recording and its ground truth.

    Attributes
    ----------
    mixture : ndarray of shape (samples, microphones)
    images : ndarray of shape (samples, talkers)
        Each talker alone at their reference microphone.
    references : list of int
        Each talker's reference microphone.
    dry : ndarray of shape (samples, talkers)
        The speech without the room.
    turns : list of (talker, start, end)
        In seconds.
    rate : int
        The sample rate in Hz.
    """

    mixture: np.ndarray
    images: np.ndarray
    references: list
    dry: np.ndarray
    turns: list
    rate: int = RATE


@cache
def load_speech_clips(include_arctic):
    """Return one recording of each talker, with unit variance."""
    directory = scenes.get_data_directory() / "speech"
    recordings = [soundfile.read(path)[0] for path in sorted(directory.glob("*.ogg"))]
    for talker in ("aew", "axb") if include_arctic else ():
        paths = sorted(directory.glob(f"arctic/*_{talker}_*.wav"))
        recordings.append(np.concatenate([soundfile.read(path)[0] for path in paths]))
    return [clip / clip.std() for clip in recordings]


def draw_speech(rng, seed, count, seconds, samplerate=RATE):
    """Return `count` talkers within 3 dB of each other, looped to `seconds` unless it is None."""
    pool = load_speech_clips(seed >= FIRST_ARCTIC_SEED)
    chosen = [pool[k] for k in np.resize(rng.permutation(len(pool)), count)]
    length = round(seconds * RATE) if seconds else min(map(len, chosen))
    dry = np.column_stack(
        [np.resize(np.roll(clip, rng.integers(len(clip))), length) for clip in chosen]
    )
    return signal.resample_poly(dry, samplerate, RATE) * 10 ** rng.uniform(-0.075, 0.075, count)


def draw_turns(rng, count, seconds, overlap):
    """Return turns of 1 to 25 s, with gaps or overlaps of up to 0.5 s and over 5 s per talker.

    With `overlap`, each turn starts so early that two people speak for a quarter of the time.
    """
    while True:
        turns = []
        durations = np.zeros(count)
        start = rng.uniform(0, 1)
        talker = rng.integers(count)
        while start < seconds - 1:
            duration = np.exp(rng.uniform(0, np.log(25)))
            end = min(start + duration, seconds)
            turns.append((talker, start, end))
            durations[talker] += end - start
            start += 0.8 * duration if overlap else duration + rng.uniform(-0.5, 0.5)
            talker = (talker + rng.integers(1, max(count, 2))) % count
        if durations.min() > 5:
            return turns


def load_office_responses(rng, count, microphones):
    """Return 500 ms of the office's measured responses, for microphones 3 to 18 cm apart."""
    interval_count = max(microphones - 1, 3)
    stride = min(rng.integers(1, 7), 31 // interval_count)
    channels = rng.integers(32 - interval_count * stride) + stride * np.arange(microphones)
    paths = sorted(scenes.get_data_directory().glob("rooms/*.wav"))
    responses = [soundfile.read(paths[k], frames=24_000)[0].T for k in rng.permutation(3)[:count]]
    return signal.resample_poly(np.array(responses)[:, None, channels], 1, 3, axis=-1)


def simulate_shoebox(
    rng, count, microphones, rt60_range, *, own=False, sway=0.0, facing=False, samplerate=RATE
):
    """Return the impulse responses of a random rectangular room, from pyroomacoustics.

    The microphones are a linear array, 3 to 20 cm apart, with the sources 0.8 to 1.6 m away. With
    `own` they are close microphones, 1 to 2 m apart and 15 to 35 cm from their talkers. `sway` is
    the radius of the head positions in metres. With `facing`, the second source mirrors the first
    across the array, so that their direct paths have the same delays.
    """
    import pyroomacoustics

    size = rng.uniform([4.6, 4.6, 2.5], [7, 6, 3])
    absorption, order = pyroomacoustics.inverse_sabine(rng.uniform(*rt60_range), size)
    material = pyroomacoustics.Material(absorption)
    room = pyroomacoustics.ShoeBox(size, samplerate, materials=material, max_order=min(order, 50))
    center = np.array([size[0] / 2, size[1] / 2, 1.1]) + rng.uniform(-0.2, 0.2, 3)
    spacing = min(rng.uniform(0.03, 0.2), 1 / microphones)
    if own:
        angles = 2 * np.pi * np.arange(count) / count + rng.uniform(0, 2 * np.pi)
        radius = rng.uniform(1, 2) / 2 / np.sin(np.pi / count)
        distances = radius + rng.uniform(0.15, 0.35, count)
    else:
        angles = np.pi * (rng.permutation(count) + rng.uniform(0.25, 0.75, count)) / count
        distances = rng.uniform(0.8, 1.6, count)
        if facing:
            angles[1] = -angles[0]
    directions = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(count)])
    line = np.outer(spacing * (np.arange(microphones) - 0.5 * (microphones - 1)), [1, 0, 0])
    room.add_microphone_array((center + (radius * directions if own else line)).T)
    position_count = SWAY_POSITION_COUNT if sway else 1
    for position in center + distances[:, None] * directions + [0, 0, 0.1]:
        for angle in 2 * np.pi * np.arange(position_count) / position_count:
            room.add_source(position + sway * np.array([np.cos(angle), np.sin(angle), 0]))
    room.compute_rir()
    tap_count = min(len(response) for row in room.rir for response in row)
    responses = np.array([[response[:tap_count] for response in row] for row in room.rir])
    return responses.swapaxes(0, 1).reshape(count, position_count, microphones, tap_count)


def convolve_responses(dry, responses, samplerate=RATE, period_seconds=5.0):
    """Return one talker's image, (samples, microphones), cycling through their head positions."""
    count = len(responses)
    position = np.arange(len(dry)) / samplerate / period_seconds * count
    image = 0
    for index, response in enumerate(responses):
        crossfade = (1 - np.abs((position - index + 1) % count - 1)).clip(0) if count > 1 else 1
        image += signal.oaconvolve((dry * crossfade)[:, None], response.T, axes=0)[: len(dry)]
    return image


def apply_turn_gates(dry, turns, samplerate):
    """Return `dry` with each talker muted outside their turns, with fades of 20 ms."""
    gates = np.zeros_like(dry)
    for talker, start, end in turns:
        gates[round(start * samplerate) : round(end * samplerate), talker] = 1
    fade = np.hanning(samplerate // 50)[:, None]
    return dry * signal.oaconvolve(gates, fade / fade.sum(), "same", axes=0)


def _mix_scene(rng, dry, images, turns, snr_db, samplerate=RATE, own=False):
    """Return the scene of the summed `images` in white noise, with a peak of 0.5."""
    references = [k if own else 0 for k in range(len(images))]
    targets = np.column_stack([image[:, m] for image, m in zip(images, references, strict=True)])
    mixture = scenes.add_noise(rng, sum(images), snr_db)
    scale = 0.5 / np.abs(mixture).max()
    return Scene(mixture * scale, targets * scale, references, dry, turns, samplerate)


def _draw_responses(rng, seed, count, microphones, samplerate, geometry):
    if seed % 2 == 0 and count <= 3 and not geometry:
        return load_office_responses(rng, count, microphones)
    return simulate_shoebox(rng, count, microphones, (0.2, 0.6), samplerate=samplerate, **geometry)


def simulate_conversation(
    seed, count, microphones, *, overlap=False, kitchen_noise=False, seconds=60, **geometry
):
    """Return talkers who take turns, at 45 dB SNR. `geometry` goes to `simulate_shoebox`.

    `kitchen_noise` adds a point source of noise at 10 dB SNR.
    """
    own = geometry.get("own", False)
    samplerate = 48_000 if own else RATE
    rng = np.random.default_rng([seed, count, overlap])
    source_count = count + kitchen_noise
    responses = _draw_responses(rng, seed, source_count, microphones, samplerate, geometry)
    turns = draw_turns(rng, count, seconds, overlap)
    dry = apply_turn_gates(draw_speech(rng, seed, count, seconds, samplerate), turns, samplerate)
    images = [
        convolve_responses(dry[:, k], responses[k], samplerate, rng.uniform(3, 8))
        for k in range(count)
    ]
    scene = _mix_scene(rng, dry, images, turns, 45, samplerate, own)
    if kitchen_noise:
        path = scenes.get_data_directory() / "noise/doing_the_dishes.wav"
        noise = convolve_responses(np.resize(soundfile.read(path)[0], len(dry)), responses[-1])
        scene.mixture += noise * scene.mixture.std() / noise.std() / 10**0.5
    return scene


@cache
def load_continuous_speech():
    """Return each of six readers with unit variance, and with pauses shortened to 0.1 s."""
    # One recording has rumble that is as loud as its speech.
    highpass = signal.butter(4, 80, "highpass", fs=RATE, output="sos")
    readers = []
    for directory in sorted(scenes.get_data_directory().glob("speech/readers/[0-9]*")):
        clips = []
        for path in sorted(directory.glob("*.flac")):
            clip = signal.sosfilt(highpass, soundfile.read(path)[0])
            frames = clip[: len(clip) // 160 * 160].reshape(-1, 160)
            is_speech = frames.var(axis=1) > clip.var() / 30
            speech = frames[ndimage.maximum_filter1d(is_speech, 11)].ravel()
            clips.append(speech / speech.std())
        readers.append(np.concatenate(clips))
    return readers


def load_meeting_turns(rng, name, seconds):
    """Return the turns in a random excerpt of a real meeting, from its RTTM file."""
    rows = np.loadtxt(scenes.get_data_directory() / f"turns/{name}.rttm", str)
    starts, durations = rows[:, 3:5].astype(float).T
    starts -= rng.uniform(0, starts.max() - seconds)
    starts, ends = starts.clip(0, seconds), (starts + durations).clip(0, seconds)
    is_inside = ends > starts
    talkers = np.unique(rows[is_inside, 7], return_inverse=True)[1]
    return list(zip(talkers, starts[is_inside], ends[is_inside], strict=True))


def simulate_continuous_turns(seed, count, microphones, *, meeting=None, seconds=90, **geometry):
    """Return talkers who do not pause within a turn, so that the turns are their utterances.

    The SNR is 45 dB. With the name of a `meeting`, it is 25 dB, and the turns and the talker count
    are those of that meeting.
    """
    rng = np.random.default_rng([seed, count, 4])
    if meeting:
        turns = load_meeting_turns(rng, meeting, seconds)
        count = 1 + max(talker for talker, _, _ in turns)
    else:
        turns = draw_turns(rng, count, seconds, False)
    readers = load_continuous_speech()
    speech = [
        np.resize(np.roll(readers[k], rng.integers(len(readers[k]))), seconds * RATE)
        for k in rng.permutation(len(readers))[:count]
    ]
    gains = 10 ** rng.uniform(-0.15, 0.15, count)
    dry = apply_turn_gates(np.column_stack(speech) * gains, turns, RATE)
    own = geometry.get("own", False)
    responses = _draw_responses(rng, seed, count, count if own else microphones, RATE, geometry)
    images = [convolve_responses(dry[:, k], responses[k]) for k in range(count)]
    return _mix_scene(rng, dry, images, turns, 25 if meeting else 45, own=own)


def _draw_three_responses(rng, seed, microphones):
    """Return three sources' responses. A seed gives the same room for up to four microphones."""
    if seed % 2:
        return simulate_shoebox(rng, 3, max(microphones, 4), (0.15, 0.5))[:, :, :microphones]
    return load_office_responses(rng, 3, microphones)[..., : RATE // 5]


def simulate_simultaneous_speech(seed, count, microphones, seconds=30):
    """Return simultaneous speech at 40 dB SNR, looped to `seconds` unless it is None."""
    rng = np.random.default_rng([seed, 1])
    responses = _draw_three_responses(rng, seed, microphones)
    dry = draw_speech(rng, seed, 3, seconds)[:, :count]
    turns = [(k, 0, len(dry) / RATE) for k in range(count)]
    return _mix_scene(
        rng, dry, [convolve_responses(dry[:, k], responses[k]) for k in range(count)], turns, 40
    )


def load_recorded_pair():
    """Return the real six-microphone recording of two simultaneous talkers."""
    directory = scenes.get_data_directory() / "arrays/two-talkers"
    mixture, samplerate = soundfile.read(directory / "observation.wav")
    images = [soundfile.read(directory / f"speech_image_{k}.wav")[0][:, 0] for k in range(2)]
    return Scene(mixture, np.column_stack(images), [0, 0], mixture, [], samplerate)


def simulate_disturbance(seed, event):
    """Simulate two simultaneous talkers on two microphones: 20 s, then `event`, then 15 s more.

    Returns the time at which the last part starts, the scene, and a control scene with no event.
    """
    resume_seconds = 20 + {"move": 0, "silence": 60, "solo": 30}[event]
    rng = np.random.default_rng([seed, 1])
    responses = _draw_three_responses(rng, seed, 2)
    dry = draw_speech(rng, seed, 2, resume_seconds + 15)
    control = [convolve_responses(dry[:, k], responses[k]) for k in range(2)]
    times = np.arange(len(dry)) / RATE
    before = dry.T * (times < 20)
    after = dry.T * (times >= resume_seconds)
    first = (
        convolve_responses(before[0] + after[0], responses[0]) if event == "silence" else control[0]
    )
    second = convolve_responses(
        before[1], responses[2 if event == "move" else 1]
    ) + convolve_responses(after[1], responses[1])
    scene = _mix_scene(rng, dry, [first, second], [], 40)
    return resume_seconds, scene, _mix_scene(rng, dry, control, [], 40)


def simulate_position_change(seed, microphones=2, seconds=90):
    """Return a conversation of two, in which the second talker moves during a pause half way."""
    rng = np.random.default_rng([seed, 2])
    responses = _draw_three_responses(rng, seed, microphones)
    half = seconds / 2
    turns = draw_turns(rng, 2, half - 1, False)
    turns += [(k, start + half, end + half) for k, start, end in draw_turns(rng, 2, half, False)]
    dry = apply_turn_gates(draw_speech(rng, seed, 2, seconds), turns, RATE)
    is_before = np.arange(len(dry)) < (half - 0.5) * RATE
    moving = convolve_responses(dry[:, 1] * is_before, responses[1]) + convolve_responses(
        dry[:, 1] * ~is_before, responses[2]
    )
    return _mix_scene(rng, dry, [convolve_responses(dry[:, 0], responses[0]), moving], turns, 45)


def simulate_leaning(seed, count, microphones=2, seconds=60):
    """Return a conversation in which each talker's head moves 15 to 30 cm every few seconds."""
    rng = np.random.default_rng([seed, 3])
    responses = simulate_shoebox(rng, count, microphones, (0.2, 0.6), sway=0.15)
    turns = draw_turns(rng, count, seconds, False)
    dry = apply_turn_gates(draw_speech(rng, seed, count, seconds), turns, RATE)
    images = []
    for speech, talker_responses in zip(dry.T, responses, strict=True):
        ends = np.cumsum(rng.uniform(2, 10, seconds))
        positions = rng.integers(SWAY_POSITION_COUNT, size=seconds)
        intervals = zip(positions, [0, *ends], ends, strict=False)
        parts = apply_turn_gates(np.tile(speech[:, None], SWAY_POSITION_COUNT), intervals, RATE)
        images.append(
            sum(convolve_responses(part, talker_responses[[k]]) for k, part in enumerate(parts.T))
        )
    return _mix_scene(rng, dry, images, turns, 45)


def add_white_noise(scene, snr_db):
    return replace(scene, mixture=scenes.add_noise(np.random.default_rng(0), scene.mixture, snr_db))


def apply_channel_gains(scene, compute_gains):
    """Apply time-varying gains. `compute_gains` maps (samples, 1) seconds to a gain per channel."""
    channel_gains = compute_gains(np.arange(len(scene.mixture))[:, None] / scene.rate)
    images = scene.images * channel_gains[:, scene.references]
    return replace(scene, mixture=scene.mixture * channel_gains, images=images)


def apply_clock_drift(scene, drift_ppm):
    """Resample the second of two microphones as if its clock were slow by `drift_ppm`."""

    def resample_columns(samples, channels):
        oversampled = signal.resample_poly(samples, 8, 1)
        indices = np.arange(8 * len(samples))
        positions = indices[::8] * (1 + drift_ppm / 1e6)
        drifted = [np.interp(positions, indices, column) for column in oversampled.T]
        return np.where(channels, np.column_stack(drifted), samples)

    images = resample_columns(scene.images, scene.references)
    return replace(scene, mixture=resample_columns(scene.mixture, [0, 1]), images=images)


def compute_improvements_db(scene, outputs, start=0, end=None):
    """Return each talker's SI-SDR improvement in dB, from `start` to `end` seconds."""
    span = slice(round(start * scene.rate), end and round(end * scene.rate))
    images = scene.images[span]
    inputs = scene.mixture[span][:, scene.references]
    input_db = [metrics.si_sdr(images[:, [k]], inputs[:, [k]])[0] for k in range(images.shape[1])]
    # A talker without a track is scored on the most similar track.
    outputs = outputs[span][:, outputs[span].any(axis=0)]
    outputs = np.tile(outputs, -(-images.shape[1] // outputs.shape[1]))
    return metrics.si_sdr(images, outputs) - input_db


def compute_diarization_error(scene, turns, collar_seconds=0.25):
    """Return missed, false and confused speech over all speech, outside the collars."""
    times = np.arange(0, len(scene.mixture) / scene.rate, 0.01)
    reference, hypothesis = np.zeros((2, len(times), 32), int)
    for talker, start, end in scene.turns:
        reference[(times >= start) & (times < end), talker] = 1
    for turn in turns:
        hypothesis[(times >= turn.start) & (times < turn.end), turn.track] = 1
    boundaries = np.array(scene.turns)[:, 1:].ravel()
    is_scored = np.abs(times[:, None] - boundaries).min(axis=1) > collar_seconds
    reference, hypothesis = reference[is_scored], hypothesis[is_scored]
    overlaps = reference.T @ hypothesis
    correct_count = overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()
    total_count = np.maximum(reference.sum(axis=1), hypothesis.sum(axis=1)).sum()
    return (total_count - correct_count) / reference.sum()
