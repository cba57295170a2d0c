"""Diagnostics of the tracks: whether each is separated and, if it is not, the cause."""

import math

import numpy as np

from streambss.block import Array
from streambss.diagnostics import Diagnosis
from streambss.room.spatial_model import SpatialModel

# A talker's position is known after about a second of speech.
MIN_SETTLED_SOFT_COUNT = 3.0
# A track is still mixed if its expected error exceeds this fraction of its power.
MAX_ERROR_RATIO = 0.25
# Onsets are unreliable in noise so loud that it is attenuated below this gain.
MIN_NOISE_RESIDUAL_GAIN = 0.6
# Channels are duplicates if the second eigenvalue of their real covariance is at most this fraction
# of the first. The self-noise of separate microphones gives more.
DUPLICATE_EIGENVALUE_RATIO = 1e-5
# More tracks than this cannot all be different talkers.
MAX_TRACKS_PER_MICROPHONE = 4

NO_SOURCE_MESSAGE = "nobody was heard: silence and steady sound show nothing of the room"
TOO_BRIEF_MESSAGE = (
    "a talker was heard too briefly to be learned: that takes about a second of speech"
)
DUPLICATE_CHANNELS_MESSAGE = (
    "the channels are copies of one microphone, so talkers cannot be told apart"
)
TRACK_OVERFLOW_MESSAGE = (
    "there are more talkers than tracks, so some share one; ask for more with --sources"
)
UNSTABLE_POSITIONS_MESSAGE = (
    "the talkers' places keep changing, so one person is on many tracks. Either they or the "
    "microphones move, or the channels were recorded on separate clocks"
)
LOW_SNR_MESSAGE = (
    "steady noise is nearly as loud as the talkers. It is turned down, but may hide a quiet "
    "talker. Move the microphones nearer to them"
)
HIGH_INTERFERENCE_MESSAGE = (
    "some talkers are still loud in each other's tracks: the microphones hear them too much alike, "
    "through too much noise or echo. Move the microphones further apart or nearer the talkers"
)


def diagnose_tracks(model: SpatialModel, error_ratios: Array) -> tuple[Diagnosis, ...]:
    """Return a diagnosis of each track, given its expected error over its power, or NaN."""
    used_tracks = model.tracks.used_tracks
    diagnoses = [Diagnosis(False, "none", False, math.nan)] * model.tracks.track_count
    if not len(used_tracks):
        diagnoses[0] = Diagnosis(True, "gaussian", False, math.nan, NO_SOURCE_MESSAGE)
    for track in used_tracks:
        ratio = error_ratios[track]
        problem = _find_problem(model, track, ratio)
        interference_db = 10 * math.log10(max(ratio, 1e-10)) if len(used_tracks) > 1 else math.nan
        diagnoses[track] = Diagnosis(True, "bursty", problem is None, interference_db, problem)
    return tuple(diagnoses)


def list_problems(model: SpatialModel, error_ratios: Array) -> list[str]:
    """Return each distinct reason why talkers are not separated, as a sentence."""
    tracks = model.tracks
    problems = [diagnosis.problem for diagnosis in diagnose_tracks(model, error_ratios)]
    used_count = len(tracks.used_tracks)
    if tracks.has_fixed_count and 0 < used_count < tracks.track_count:
        problems.append(
            f"only {used_count} of the {tracks.track_count} talkers asked for were found"
        )
    return [f"{text[0].upper()}{text[1:]}." for text in dict.fromkeys(problems) if text]


def _find_problem(model: SpatialModel, track: int, error_ratio: float) -> str | None:
    tracks, statistics = model.tracks, model.counter.statistics
    is_member = tracks.source_tracks == track
    used_count = len(tracks.used_tracks)
    if (tracks.is_overflow & tracks.is_voice)[is_member].any():
        return TRACK_OVERFLOW_MESSAGE
    if used_count > MAX_TRACKS_PER_MICROPHONE * len(model.gains):
        return UNSTABLE_POSITIONS_MESSAGE
    if statistics.soft_counts[is_member].sum() < MIN_SETTLED_SOFT_COUNT:
        return TOO_BRIEF_MESSAGE
    if used_count == 1 and _are_channels_duplicates(statistics.scatter[is_member]):
        return DUPLICATE_CHANNELS_MESSAGE
    if error_ratio > MAX_ERROR_RATIO and tracks.is_voice[is_member].any():
        return HIGH_INTERFERENCE_MESSAGE
    if model.noise.residual_gain < MIN_NOISE_RESIDUAL_GAIN:
        return LOW_SNR_MESSAGE
    return None


def _are_channels_duplicates(scatter: Array) -> bool:
    # eigvalsh reads only the lower triangle, which holds the real parts.
    eigenvalues = np.linalg.eigvalsh(scatter.sum(axis=(0, 1, 4), dtype=float))
    return bool(eigenvalues[-2] <= DUPLICATE_EIGENVALUE_RATIO * eigenvalues[-1])
