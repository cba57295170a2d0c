"""Conversion between a `SpatialModel` and the metadata and arrays of a model file.

The keys are part of the file format, so each is mapped to its attribute explicitly.
`RoomSeparator.save` adds the settings and the diagnostics. "seats" lists the sources, and "talkers"
the tracks in use. Every array except "gains" and "noise" has a row for each source. Bins are 31 Hz
apart in "signatures" and 3.9 Hz apart elsewhere, and the microphones are those of
`features.select_microphones`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streambss._kernels.simd_tiles import TILE_BINS
from streambss.block import Array
from streambss.room import hermitian
from streambss.room.counting import MAX_SOURCES
from streambss.room.spatial_model import SpatialModel


def _get_source_arrays(model: SpatialModel) -> dict[str, Array]:
    """Return the arrays that are stored unchanged, by stored key."""
    statistics, voices = model.counter.statistics, model.voices
    return {
        "frames": model.frame_counts,
        "onsets": statistics.soft_counts,
        "echo_patterns": statistics.reverberation_features,
        "vowels": statistics.vowel_counts,
        "levels_db": statistics.levels_db,
        "pitch_histograms": voices.pitch_histograms,
        "envelopes": voices.envelopes,
        "voice_frames": voices.frame_counts,
        "active_frames": voices.active_frame_counts,
    }


def _get_source_matrices(model: SpatialModel) -> dict[str, Array]:
    """Return the packed arrays that are stored as complex (sources, bins, size, size), by key."""
    return {"covariances": model.covariances, "signatures": model.counter.statistics.scatter}


def encode_model(model: SpatialModel) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the metadata and the arrays that describe `model`."""
    ids, tracks = model.counter.source_ids, model.tracks
    arrays = {key: array[ids] for key, array in _get_source_arrays(model).items()}
    for key, packed in _get_source_matrices(model).items():
        matrices = hermitian.unpack_matrices(packed[ids]).astype(np.complex64)
        arrays[key] = matrices.reshape(len(ids), packed.shape[1] * TILE_BINS, *matrices.shape[3:])
    arrays["gains"] = model.gains
    arrays["noise"] = model.noise.power.ravel()
    metadata = {
        "tracks": tracks.track_count,
        "seats": [
            {
                "track": tracks.source_tracks[source_id],
                "proven": tracks.is_confirmed[source_id],
                "crowded": tracks.is_overflow[source_id],
            }
            for source_id in ids
        ],
        "talkers": [
            {
                "track": track,
                "reference": tracks.reference_channels[track],
                "nearest": tracks.nearest_channels[track],
                "own": tracks.has_close_microphone[track],
            }
            for track in tracks.used_tracks
        ],
        "noise_kept": model.noise.residual_gain,
    }
    return metadata, arrays


def decode_model(
    model: SpatialModel, metadata: Mapping[str, Any], arrays: Mapping[str, Array]
) -> None:
    """Load the result of `encode_model` into a new `model`. Raise `ValueError` if it is invalid."""
    source_count = len(metadata["seats"])
    if source_count > MAX_SOURCES:
        raise ValueError(f"seats has {source_count} entries; expected at most {MAX_SOURCES}")
    model.counter.is_used[:source_count] = True
    for key, array in _get_source_arrays(model).items():
        array[:source_count] = _read_array(arrays, key, (source_count, *array.shape[1:]))
    for key, packed in _get_source_matrices(model).items():
        tile_count, size = packed.shape[1:3]
        shape = (source_count, tile_count * TILE_BINS, size, size)
        matrices = _read_array(arrays, key, shape, is_complex=True)
        _check_eigenvalues(key, matrices, may_be_singular=key == "signatures")
        tiled = matrices.reshape(source_count, tile_count, TILE_BINS, size, size)
        packed[:source_count] = hermitian.pack_matrices(tiled)
    model.noise.power.flat[:] = _read_array(arrays, "noise", (model.noise.power.size,))
    model.gains[:] = _read_array(arrays, "gains", model.gains.shape)
    model.is_calibrated = source_count > 0
    for key, array, minimum in (
        ("frames", model.frame_counts, 0),
        ("noise", model.noise.power, 0),
        ("gains", model.gains, 1),
    ):
        if array.min() < minimum:
            raise ValueError(f"{key} contains {array.min():g}; expected at least {minimum}")
    model.noise.residual_gain = float(metadata["noise_kept"])
    if not 0 <= model.noise.residual_gain <= 1:
        raise ValueError(f"noise_kept is {model.noise.residual_gain}; expected 0 to 1")
    _decode_tracks(model, metadata)


def _decode_tracks(model: SpatialModel, metadata: Mapping[str, Any]) -> None:
    tracks = model.tracks
    tracks.track_count = _read_integer(metadata, "tracks", range(1, MAX_SOURCES + 1))
    tracks.is_voice[:] = model.voices.detect_voices(model.counter.statistics.vowel_counts)
    valid_tracks = range(tracks.track_count)
    valid_channels = range(len(model.gains))
    for source_id, source in enumerate(metadata["seats"]):
        tracks.source_tracks[source_id] = _read_integer(source, "track", valid_tracks)
        tracks.is_confirmed[source_id] = source["proven"]
        tracks.is_overflow[source_id] = source["crowded"]
    tracks.update_labels()
    for talker in metadata["talkers"]:
        track = _read_integer(talker, "track", valid_tracks)
        tracks.reference_channels[track] = _read_integer(talker, "reference", valid_channels)
        tracks.nearest_channels[track] = _read_integer(talker, "nearest", valid_channels)
        tracks.has_close_microphone[track] = talker["own"]


def _read_array(
    arrays: Mapping[str, Array], key: str, shape: tuple[int, ...], *, is_complex: bool = False
) -> Array:
    array = arrays[key]
    if array.shape != shape or array.dtype.kind != ("c" if is_complex else "f"):
        raise ValueError(
            f"{key} has shape {array.shape} and dtype {array.dtype}; "
            f"expected {shape} and a {'complex' if is_complex else 'float'} dtype"
        )
    if not np.isfinite(array).all():
        raise ValueError(f"{key} contains NaN or infinity; expected finite values")
    return array


def _read_integer(metadata: Mapping[str, Any], key: str, valid: range) -> int:
    value = metadata[key]
    if not (isinstance(value, int) and value in valid):
        raise ValueError(f"{key} is {value!r}; expected an integer from {valid[0]} to {valid[-1]}")
    return value


def _check_eigenvalues(key: str, matrices: Array, *, may_be_singular: bool) -> None:
    lowest = np.linalg.eigvalsh(matrices).min(initial=np.inf)
    tolerance = 1e-3 * np.abs(matrices).max(initial=0)
    if lowest < -tolerance if may_be_singular else lowest <= 0:
        expected = "positive semidefinite" if may_be_singular else "positive definite"
        raise ValueError(f"{key} has an eigenvalue of {lowest:g}; expected {expected} matrices")
