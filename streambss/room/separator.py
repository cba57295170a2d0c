"""`RoomSeparator`: streaming separation of talkers from a convolutive mixture."""

import copy
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from streambss._util.call_guard import CallGuard, reject_concurrent_calls
from streambss._util.state import Stateful, get_state, set_state
from streambss.block import Array, as_samples, check_shape, find_gaps, iter_blocks
from streambss.diagnostics import Diagnosis, Talker
from streambss.errors import InputError, NotFittedError
from streambss.model import read_model, write_model
from streambss.processor import extract_state, prefix_state
from streambss.room import assessment, serialization
from streambss.room.counting import MAX_SOURCES
from streambss.room.features import create_windows
from streambss.room.frame_reservoir import FrameReservoir
from streambss.room.kernel_loading import load_kernels
from streambss.room.spatial_model import MEMORY_FRAMES, SpatialModel
from streambss.room.turns import Turn
from streambss.room.wiener_separator import LabeledSamples, WienerSeparator

MAX_MICROPHONES = 32
MAX_SAMPLERATE = 768_000
# `apply` filters this many frames at a time, which bounds its memory.
APPLY_CHUNK_FRAMES = 16


def check_samplerate(samplerate: object) -> float:
    """Return `samplerate` as a float. Raise `InputError` if it is missing or out of range."""
    if not (isinstance(samplerate, Real) and 0 < float(samplerate) <= MAX_SAMPLERATE):
        raise InputError(
            f"samplerate is {samplerate!r}; a room needs a sample rate above 0 and up to "
            f"{MAX_SAMPLERATE} Hz"
        )
    return float(samplerate)


class RoomSeparator(Stateful):
    """Separates talkers in a room onto one track each, as the samples arrive.

    A track is the talker's image at their close microphone if they have one, and otherwise at the
    first microphone. A call that would change it while another thread's call is running raises an
    `InputError`.

    Parameters
    ----------
    samplerate : float
        In Hz.
    n_sources : int, "auto" or None
        The number of talkers and of tracks, from 1 to 32. It may exceed the microphone count.
        With None or "auto" there are as many tracks as channels, and the unused ones are zeros;
        after `fit_blocks` there is one track for each talker.
    low_delay : bool
        Reduce `latency` from 256 ms to 32 ms, at a small cost in accuracy.

    Attributes
    ----------
    latency : int
        The exact delay of the output, in samples.
    channels : int
        The number of microphones, or 0 before `allocate_state` or the first block.
    channel_names : tuple of str, or None
        The last names given to `check_channel_names`.
    is_loaded : bool
        Whether the separator was loaded from a model file.

    Examples
    --------
    >>> room = RoomSeparator(16_000)
    >>> mixture = np.zeros((8_000, 2))
    >>> delayed = np.concatenate([room.process(mixture), room.flush()])
    >>> delayed[room.latency :].shape
    (8000, 2)
    """

    transient_attributes = ("samplerate", "n_sources", "low_delay", "latency")

    def __init__(
        self, samplerate: float, n_sources: int | str | None = None, *, low_delay: bool = False
    ) -> None:
        self.n_sources: int | None
        if n_sources is None or n_sources == "auto":
            self.n_sources = None
        elif isinstance(n_sources, Integral) and 1 <= int(n_sources) <= MAX_SOURCES:
            self.n_sources = int(n_sources)
        else:
            raise InputError(
                f'n_sources is {n_sources!r}; a room expects None, "auto" or 1 to {MAX_SOURCES}'
            )
        self.samplerate = check_samplerate(samplerate)
        self.channels = 0
        self.channel_names: tuple[str, ...] | None = None
        self.is_loaded = False
        self._is_float32 = False
        self._call_guard = CallGuard()
        self.rewind(low_delay=low_delay)
        load_kernels()

    @reject_concurrent_calls
    def allocate_state(self, channels: int, tracks: int | None = None) -> None:
        """Allocate a new state, which the first block does otherwise.

        Parameters
        ----------
        channels : int
            The number of microphones.
        tracks : int, optional
            The number of tracks. The default is `n_sources`, or else `channels`.
        """
        check_shape((0, channels))
        if channels > MAX_MICROPHONES:
            raise InputError(
                f"a room is separated from at most {MAX_MICROPHONES} microphones, but there are "
                f"{channels} channels; choose some of them with --pick"
            )
        self.channels = channels
        track_count = tracks or self.n_sources or channels
        self._model = SpatialModel(channels, track_count, self._windows.analysis, self.samplerate)
        self._model.tracks.has_fixed_count = self.n_sources is not None
        self._previous_error_ratios = np.full(MAX_SOURCES, np.nan)
        self._filter = WienerSeparator(self._model.snapshot, self._windows, self.samplerate, None)

    @reject_concurrent_calls
    def rewind(self, *, low_delay: bool | None = None, drop: Iterable[int] | None = None) -> None:
        """Start another stream from the same room, and keep the talkers.

        Parameters
        ----------
        low_delay : bool, optional
            A new value for that setting.
        drop : iterable of int, optional
            Track indices. The output is then the input's channels minus those talkers.
        """
        if drop is not None:
            drop = tuple(drop)
            self._check_tracks(drop)
        if low_delay is not None:
            self.low_delay = bool(low_delay)
            self._windows = create_windows(self.samplerate, self.low_delay)
            self.latency = len(self._windows.synthesis) - 1
        if self.channels:
            self._previous_error_ratios = self._compute_error_ratios()
            self._model.start_stream(self._windows.analysis)
            self._filter = WienerSeparator(
                self._model.snapshot, self._windows, self.samplerate, drop
            )

    def check_channel_names(self, channel_names: Sequence[str] | None) -> None:
        """Record the input's channel names. Raise `InputError` if they permute the known ones."""
        known_names = self.channel_names
        names = tuple(channel_names or ())
        if known_names and names != known_names and sorted(names) == sorted(known_names):
            raise InputError(
                f"the channels are {', '.join(names)}, but the room was learned with them in the "
                f"order {', '.join(known_names)}; give them in that order"
            )
        self.channel_names = names or known_names

    def validate_samples(self, samples: ArrayLike) -> Array:
        """Return `samples` as an array. Raise `InputError` for a wrong shape, NaN or infinity."""
        array = as_samples(samples, self.channels or None)
        if not np.isfinite(array).all():
            framers = (self._model.framer, self._filter.framer) if self.channels else ()
            find_gaps(array, "raise", max((framer.sample_count for framer in framers), default=0))
        return array

    def process(self, samples: ArrayLike, *, upcoming: ArrayLike | None = None) -> Array:
        """Learn from the next samples, and separate them.

        Parameters
        ----------
        samples : array_like of shape (samples, channels)
        upcoming : array_like of shape (samples, channels), optional
            The samples to learn from instead. Learning and separation each have their own position
            in the stream, so for lookahead, start with `partial_fit` and then pass this.

        Returns
        -------
        ndarray of shape (samples, tracks)
            Delayed by `latency`.
        """
        return self.filter_samples(samples, samples if upcoming is None else upcoming).samples

    @reject_concurrent_calls
    def filter_samples(self, samples: ArrayLike, upcoming: ArrayLike | None) -> LabeledSamples:
        """As `process`, or as `apply` if `upcoming` is None, but with the speech labels."""
        mixture = self.validate_samples(samples)
        training = None
        if upcoming is not None:
            training = mixture if upcoming is samples else self.validate_samples(upcoming)
            if training.shape != mixture.shape:
                raise InputError(f"upcoming has shape {training.shape}; expected {mixture.shape}")
        self._accept_format(mixture)
        shape = len(mixture), self._filter.output_count
        output, speech = np.empty(shape, mixture.dtype), np.empty(shape, np.int8)
        start = 0
        while start < len(mixture):
            snapshot = self._model.snapshot
            if training is None:
                rows = slice(start, start + APPLY_CHUNK_FRAMES * self._windows.hop_samples)
            else:
                rows = slice(start, start + self._model.push_samples(training[start:]))
            output[rows], speech[rows] = self._filter.push_samples(mixture[rows], snapshot)
            start = rows.stop
        return LabeledSamples(output, speech)

    @reject_concurrent_calls
    def partial_fit(self, samples: ArrayLike) -> Self:
        """Learn from the next samples, of shape (samples, channels), without separating them."""
        mixture = self.validate_samples(samples)
        self._accept_format(mixture)
        while len(mixture):
            mixture = mixture[self._model.push_samples(mixture) :]
        return self

    @reject_concurrent_calls
    def fit_blocks(self, blocks: Iterable[ArrayLike], *, fixed: bool = False) -> Self:
        """Find the talkers in a whole recording, give each a track, and `rewind`.

        After that the tracks are constant, and `process` adapts only to small movements.

        Parameters
        ----------
        blocks : iterable of array_like of shape (samples, channels)
        fixed : bool
            Weight the whole recording equally, with no forgetting, which suits `apply`.
        """
        for block in iter_blocks(blocks):
            self.partial_fit(np.asarray(block)[:0])  # Allocates the model.
            self._model.memory_frames = math.inf if fixed else MEMORY_FRAMES
            self._model.reservoir = self._model.reservoir or FrameReservoir()
            self.partial_fit(block)
        model = self._get_model()
        model.finalize_estimates()
        model.tracks.rebuild_tracks(model.counter, model.voices, model.gains)
        model.is_counting = False
        model.memory_frames = MEMORY_FRAMES
        self.rewind()
        return self

    def apply(self, samples: ArrayLike) -> Array:
        """Separate the next samples as `process` does, without learning.

        Parameters
        ----------
        samples : array_like of shape (samples, channels)

        Returns
        -------
        ndarray of shape (samples, tracks)
            Delayed by `latency`.
        """
        return self.filter_samples(samples, None).samples

    @reject_concurrent_calls
    def finalize_estimates(self) -> None:
        """Complete all pending learning from the samples so far, as at the end of a recording."""
        if self.channels:
            self._model.finalize_estimates()

    def flush(self) -> Array:
        """Return the pending output, of shape (latency, tracks), and leave the state unchanged."""
        dtype = np.float32 if self._is_float32 else np.float64
        if not self.channels:
            return np.zeros((0, self.n_sources or 0), dtype)
        return self.flush_samples().samples.astype(dtype)

    @reject_concurrent_calls
    def flush_samples(self) -> LabeledSamples:
        """As `flush`, but in float64 and with the speech labels."""
        snapshot = self._get_model().snapshot
        filter_copy = copy.deepcopy(self._filter)
        silence = np.tile(filter_copy.framer.dc_offset, (self.latency, 1))
        return filter_copy.push_samples(silence, snapshot)

    def take_turns(self) -> list[Turn]:
        """Return the turns that have ended since the last call, up to the newest 4096."""
        if not self.channels:
            return []
        pending = self._filter.turns.pending_turns
        return [pending.popleft() for _ in range(len(pending))]

    @reject_concurrent_calls
    def skip_samples(self, sample_count: int) -> None:
        """Record that `sample_count` samples were lost here, so that later turns count them."""
        self._get_model()
        self._filter.turns.add_gap(self._filter.framer.sample_count, sample_count)

    @reject_concurrent_calls
    def end_turns(self) -> None:
        """End the open turns, as at the end of the stream."""
        if self.channels:
            self._filter.turns.close_turns()

    @reject_concurrent_calls
    def get_state(self) -> dict[str, Array]:
        """Return a copy of the state, also between two blocks of `fit_blocks`."""
        self._get_model().scheduler.run_ahead()
        reservoir = self._model.reservoir
        return get_state(self) | prefix_state(
            "reservoir", reservoir.get_state() if reservoir else {}
        )

    @reject_concurrent_calls
    def set_state(self, state: Mapping[str, Array]) -> None:
        """Load the result of `get_state`, given the same settings, channels and tracks."""
        self._get_model().scheduler.finish_steps()
        set_state(self, state)
        if reservoir_state := extract_state("reservoir", state):
            self._model.reservoir = FrameReservoir()
            self._model.reservoir.set_state(reservoir_state)

    @reject_concurrent_calls
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and the learned room to a model file, which contains no audio."""
        self._get_model().scheduler.run_ahead()
        metadata, arrays = serialization.encode_model(self._model)
        error_ratios = self._compute_error_ratios()
        diagnoses = self.diagnostics_
        for entry, talker in zip(metadata["talkers"], self.talkers_, strict=True):
            error_ratio = error_ratios[talker.track]
            entry |= {
                "settled": diagnoses[talker.track].settled,
                "problem": diagnoses[talker.track].problem,
                "interference": error_ratio if math.isfinite(error_ratio) else None,
                "seconds": talker.seconds,
                "voice": talker.voice,
            }
        metadata |= {
            "samplerate": self.samplerate,
            "channels": self.channels,
            "channel_names": self.channel_names,
            "settings": {"n_sources": self.n_sources, "low_delay": self.low_delay},
        }
        write_model(path, "room", metadata, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return a saved separator, ready for a new stream. It keeps its tracks, and adapts."""
        with read_model(path, "room") as (metadata, arrays):
            room = cls(metadata["samplerate"], **metadata["settings"])
            room.allocate_state(metadata["channels"])
            room.check_channel_names([str(name) for name in metadata["channel_names"] or ()])
            serialization.decode_model(room._model, metadata, arrays)
            for entry in metadata["talkers"]:
                if entry["interference"] is not None:
                    room._previous_error_ratios[entry["track"]] = entry["interference"]
        room.is_loaded = True
        room.rewind()
        return room

    @property
    def track_count(self) -> int:
        """The number of tracks."""
        return self._get_model().tracks.track_count

    @property
    def n_sources_(self) -> int:
        """The number of tracks that are not zeros."""
        return max(len(self._get_model().tracks.used_tracks), 1)

    @property
    def talkers_(self) -> tuple[Talker, ...]:
        """A description of each track that is in use."""
        tracks = self._get_model().tracks
        speech_seconds = self._filter.turns.speech_seconds
        voice_tracks = tracks.source_tracks[tracks.is_voice & tracks.is_confirmed].tolist()
        return tuple(
            Talker(
                track,
                float(speech_seconds[track]),
                int(tracks.nearest_channels[track]),
                bool(tracks.has_close_microphone[track]),
                track in voice_tracks,
            )
            for track in tracks.used_tracks.tolist()
        )

    @property
    def speaking_(self) -> tuple[bool, ...]:
        """For each track, whether it contains speech at the end of the output so far."""
        self._get_model()
        return tuple(self._filter.turns.is_speaking.tolist())

    @property
    def diagnostics_(self) -> tuple[Diagnosis, ...]:
        """A diagnosis of each track, over all the output so far."""
        return assessment.diagnose_tracks(self._get_model(), self._compute_error_ratios())

    @property
    def problems_(self) -> list[str]:
        """The reasons why talkers are not separated, as sentences. It is empty on success."""
        return assessment.list_problems(self._get_model(), self._compute_error_ratios())

    def _compute_error_ratios(self) -> Array:
        """Return each track's expected error over its power; with no output yet, the last one."""
        ratios = self._previous_error_ratios.copy()
        power = self._filter.track_power
        np.divide(self._filter.error_power, power, out=ratios[: len(power)], where=power > 0)
        return ratios

    def _get_model(self) -> SpatialModel:
        """Return the model. Raise `NotFittedError` if it has not been allocated."""
        if not self.channels:
            raise NotFittedError("no samples have been seen yet; call process first")
        return self._model

    def _check_tracks(self, tracks: tuple[int, ...]) -> None:
        track_count = self.track_count
        for track in tracks:
            if not (isinstance(track, Integral) and 0 <= int(track) < track_count):
                raise InputError(
                    f"there is no track with index {track!r}: the room has {track_count}, counted "
                    "from 0 in Python and from 1 in the command"
                )

    def _accept_format(self, mixture: Array) -> None:
        """Allocate the state on the first block, and record the dtype for `flush`."""
        if not self.channels:
            self.allocate_state(mixture.shape[1])
        self._is_float32 = mixture.dtype == np.float32
