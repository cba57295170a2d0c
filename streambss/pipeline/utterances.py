"""Cutting a separated stream into utterances, for a speech recogniser."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from streambss._util.buffers import BlockBuffer
from streambss._util.closing import ClosingIterator
from streambss.audio.voice_activity import NO_SPEECH, VoiceActivityDetector
from streambss.block import Array, Block, concatenate_blocks, iter_blocks
from streambss.errors import InputError
from streambss.io.checks import check_samplerate
from streambss.pipeline.generators import separate

# The margins cover a weak first or last consonant. Reverberation already prolongs the end.
START_MARGIN_SECONDS = 0.2
END_MARGIN_SECONDS = 0.1
# In a stream that starts with speech, activity is unknown until the first dip. An utterance that
# is detected within this time therefore starts with the stream.
STARTUP_SECONDS = 0.5
# Shorter activity is a click or leakage, and not a word.
MIN_SPEECH_SECONDS = 0.15
# The resolution of the activity of a matrix's sources, and of a split where there is no pause.
FRAME_SECONDS = 0.016
# A matrix's source below this fraction of the loudest one's power may be leakage from it.
MIN_POWER_FRACTION = 0.01
MIN_MAX_DURATION_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class Utterance:
    """One talker's speech between two silences.

    Attributes
    ----------
    track : int
        The talker's label: their column in the separated stream, or a higher number for a talker
        who shares a column because the stream has too few.
    start_sample, end_sample : int
        Indices in the input stream. The end is exclusive.
    data : ndarray of shape (end_sample - start_sample,)
        The separated samples, at the stream's rate. Lost samples are zeros.
    """

    track: int
    start_sample: int
    end_sample: int
    data: Array


def iter_utterances(
    blocks: Iterable[ArrayLike],
    *,
    min_silence: float = 0.5,
    max_duration: float = 30.0,
    samplerate: float | None = None,
) -> ClosingIterator[Utterance]:
    """Yield each talker's utterances as they end.

    Parameters
    ----------
    blocks : iterable of Block or of array-like of shape (samples, channels)
        The output of `separate`, or any input for it, which is then separated with its defaults.
    min_silence : float
        The seconds of a talker's silence that end their utterance.
    max_duration : float
        In seconds, at least 1. A longer utterance is split, at a pause if it has one. This bounds
        the memory.
    samplerate : float, optional
        In hertz, for blocks that have none.

    Returns
    -------
    iterator of Utterance
        Different talkers' utterances may overlap. Closing the iterator, directly or as a context
        manager, closes `blocks`.
    """
    _check_seconds("min_silence", min_silence, FRAME_SECONDS)
    _check_seconds("max_duration", max_duration, MIN_MAX_DURATION_SECONDS)
    check_samplerate(samplerate)
    # `separate` must get a file or a device itself, to read it twice or to compile before it opens.
    if hasattr(blocks, "rereadable") or hasattr(blocks, "template"):
        blocks = separate(blocks, samplerate=samplerate)
    utterances = _generate_utterances(iter_blocks(blocks), min_silence, max_duration, samplerate)
    return ClosingIterator(utterances, blocks)


def _check_seconds(name: str, value: object, minimum: float) -> None:
    if not (isinstance(value, Real) and minimum <= float(value) < math.inf):
        raise InputError(f"{name} is {value!r}; expected finite seconds, at least {minimum:g}")


def _generate_utterances(
    blocks: Iterator[Block], min_silence: float, max_duration: float, samplerate: float | None
) -> Iterator[Utterance]:
    if (first := next(blocks, None)) is None:
        return
    if not (samplerate := samplerate or first.samplerate):
        raise InputError(
            "utterances need a sample rate, and the blocks have none; pass samplerate="
        )
    blocks = chain([first], blocks)
    if first.speech is None and first.unmixing is None:
        blocks = separate(blocks, samplerate=samplerate)
    segmenter = _Segmenter(samplerate, min_silence, max_duration)
    labeler = None
    for block in filter(len, blocks):
        if (speech := block.speech) is None:
            labeler = labeler or _SourceLabeler(samplerate, block.data.shape[1])
            speech = labeler.label_samples(block.data)
        yield from segmenter.push_block(Block(np.array(block), block.start, speech=speech.copy()))
    yield from segmenter.flush_utterances()


def _get_frame_samples(samplerate: float) -> int:
    return max(round(FRAME_SECONDS * samplerate), 2)


class _SourceLabeler:
    """Labels each of a matrix's sources with its own index where it is active, one frame late."""

    def __init__(self, samplerate: float, source_count: int) -> None:
        frame_samples = _get_frame_samples(samplerate)
        self._buffer = BlockBuffer(frame_samples, source_count)
        self._detector = VoiceActivityDetector(
            source_count, frame_samples / samplerate, has_shared_noise=False
        )
        self._last_labels = np.full((1, source_count), NO_SPEECH, np.int16)

    def label_samples(self, samples: Array) -> Array:
        """Return the `Block.speech` of the next (samples, sources)."""
        start, labels = self._buffer.row_count, self._last_labels
        if variances := [frame.var(axis=0) for frame in self._buffer.push_rows(samples)]:
            powers = np.nan_to_num(variances)
            is_active = self._detector.push_frames(powers)
            is_active &= powers > MIN_POWER_FRACTION * powers.max(axis=1, keepdims=True)
            indices = np.arange(samples.shape[1], dtype=labels.dtype)
            labels = np.concatenate([labels, np.where(is_active, indices, NO_SPEECH)])
            self._last_labels = labels[-1:]
        return labels.repeat(self._buffer.length, axis=0)[start : start + len(samples)]


@dataclass
class _OpenUtterance:
    """The stream indices of an utterance's first sample, and of the end of its speech so far."""

    start: int
    speech_end: int
    #: Its speech must end after this index, or it is too short to be a word.
    min_speech_end: int


class _Segmenter:
    """Finds the utterances in labelled blocks, and retains only the samples that they may need."""

    def __init__(self, samplerate: float, min_silence: float, max_duration: float) -> None:
        self._silence_samples = math.ceil(min_silence * samplerate)
        self._max_samples = max(int(max_duration * samplerate), 2)
        self._min_speech_samples = round(MIN_SPEECH_SECONDS * samplerate)
        self._frame_samples = _get_frame_samples(samplerate)
        # The margins fit within a silence, so that one talker's utterances never overlap.
        scale = samplerate * min(min_silence / (START_MARGIN_SECONDS + END_MARGIN_SECONDS), 1)
        self._start_margin = int(scale * START_MARGIN_SECONDS)
        self._end_margin = int(scale * END_MARGIN_SECONDS)
        self._startup_samples = min(round(STARTUP_SECONDS * samplerate), self._silence_samples)
        self._first_index: int | None = None
        self._history: deque[Block] = deque()  # Consecutive blocks.
        self._open: dict[int, _OpenUtterance] = {}

    @property
    def _next_index(self) -> int:
        return self._history[-1].start + len(self._history[-1])

    def _get_utterance_start(self, speech_start: int) -> int:
        """Return the index of the first sample to keep for speech that is detected at an index."""
        is_startup = speech_start - (self._first_index or 0) < self._startup_samples
        return max(0 if is_startup else speech_start - self._start_margin, self._history[0].start)

    def push_block(self, block: Block) -> list[Utterance]:
        """Take ownership of `block`, and return the utterances that have ended."""
        if self._first_index is None:
            self._first_index = block.start
        ended: list[Utterance] = []
        lost_count = block.start - self._next_index if self._history else 0
        if lost_count >= self._silence_samples:
            ended += self.flush_utterances()
        elif lost_count:
            zeros = np.zeros((lost_count, block.data.shape[1]), block.data.dtype)
            speech = np.full(zeros.shape, NO_SPEECH, np.int8)
            self._history.append(Block(zeros, self._next_index, speech=speech))
        self._history.append(block)
        labels = np.asarray(block.speech)
        for label in np.unique(labels[labels != NO_SPEECH]).tolist():
            for start, stop in (block.start + _find_runs((labels == label).any(axis=1))).tolist():
                ended += self._add_speech(label, start, stop)
        for label, utterance in list(self._open.items()):
            if self._next_index - utterance.speech_end >= self._silence_samples:
                ended += self._close_utterance(label)
        starts = [utterance.start for utterance in self._open.values()]
        first_needed = min([self._get_utterance_start(self._next_index), *starts])
        while len(self._history) > 1 and self._history[1].start <= first_needed:
            self._history.popleft()
        return sorted(ended, key=lambda utterance: utterance.end_sample)

    def flush_utterances(self) -> list[Utterance]:
        """End all the open utterances, as at the end of the stream."""
        labels = sorted(self._open, key=lambda label: self._open[label].speech_end)
        ended = [utterance for label in labels for utterance in self._close_utterance(label)]
        self._history.clear()
        return ended

    def _add_speech(self, label: int, start: int, stop: int) -> Iterator[Utterance]:
        if label in self._open and start - self._open[label].speech_end >= self._silence_samples:
            yield from self._close_utterance(label)
        if label not in self._open:
            first = self._get_utterance_start(start)
            self._open[label] = _OpenUtterance(first, stop, start + self._min_speech_samples)
        utterance = self._open[label]
        utterance.speech_end = stop
        while stop - utterance.start > self._max_samples:
            data, is_speech = self._read_talker(label, utterance.start, self._max_samples)
            length = _find_split(data, is_speech, self._frame_samples)
            if is_speech[:length].any():
                yield Utterance(
                    label, utterance.start, utterance.start + length, data[:length].copy()
                )
            utterance.start += length

    def _close_utterance(self, label: int) -> Iterator[Utterance]:
        utterance = self._open.pop(label)
        if utterance.speech_end >= utterance.min_speech_end:
            start = utterance.start
            stop = min(
                utterance.speech_end + self._end_margin, start + self._max_samples, self._next_index
            )
            yield Utterance(label, start, stop, self._read_talker(label, start, stop - start)[0])

    def _read_talker(self, label: int, start: int, length: int) -> tuple[Array, Array]:
        """Return a talker's samples, and where they speak. A talker can change columns."""
        stop = start + length
        span = concatenate_blocks(
            [
                block.slice_rows(max(start - block.start, 0), stop - block.start)
                for block in self._history
                if block.start < stop and block.start + len(block) > start
            ]
        )
        is_talker = np.asarray(span.speech) == label
        is_speech, rows = is_talker.any(axis=1), np.arange(length)
        # A pause is read from the column of the speech before it, or else of the first speech.
        speech_rows = np.maximum.accumulate(np.where(is_speech, rows, is_speech.argmax()))
        return span.data[rows, is_talker.argmax(axis=1)[speech_rows]], is_speech


def _find_runs(mask: Array) -> Array:
    """Return the (start, stop) of each run of True, as (runs, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _find_split(data: Array, is_speech: Array, frame_samples: int) -> int:
    """Return the middle of a long and late pause, or else the quietest point in the second half."""
    pauses = _find_runs(~is_speech)
    if len(pauses := pauses[pauses[:, 0] > 0]):
        starts, stops = pauses.T
        return int(pauses[((stops - starts) * starts).argmax()].mean())
    frames = np.lib.stride_tricks.sliding_window_view(data, frame_samples)[::frame_samples]
    first = len(frames) // 2
    return (first + int(frames[first:].var(axis=1).argmin())) * frame_samples + frame_samples // 2
