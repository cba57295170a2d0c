"""Voice activity detection on the separated tracks: who speaks when, and for how long."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from streambss._util.state import Stateful
from streambss.block import Array

# A track is active in a frame if it has this mixture weight and this fraction of its peak power,
# and the total power is this multiple of the noise floor.
MIN_MIXTURE_WEIGHT = 0.3
MIN_PEAK_POWER_FRACTION = 3e-3
NOISE_FLOOR_FACTOR = 2.0
PEAK_DECAY_NEPERS_PER_SECOND = 0.02
FLOOR_RISE_NEPERS_PER_SECOND = 0.2
# A longer pause ends a turn.
MAX_PAUSE_SECONDS = 1.0
MIN_TURN_SECONDS = 0.3
# Older turns are discarded, so that memory is bounded.
MAX_PENDING_TURNS = 4096


@dataclass(frozen=True)
class Turn:
    """An interval of speech on one track. Turns on different tracks may overlap.

    Attributes
    ----------
    track : int
    start, end : float
        In seconds from index 0 of the input stream, whose lost samples count too.
    """

    track: int
    start: float
    end: float


class TurnDetector(Stateful):
    """Finds turns in frames `hop_samples` apart, the first of them centred at `first_center`.

    A *position* counts only the samples that were processed, and an *index* the lost ones too.
    """

    transient_attributes = ("_hop_samples", "_samplerate")
    resizable_attributes = ("_pending_gaps",)

    def __init__(
        self, track_count: int, samplerate: float, hop_samples: int, first_center: int
    ) -> None:
        self.pending_turns: deque[Turn] = deque(maxlen=MAX_PENDING_TURNS)
        self._samplerate, self._hop_samples = samplerate, hop_samples
        self._next_position = first_center
        # The lost samples before that position, and the (position, sample count) of later gaps.
        self._lost_count = 0
        self._pending_gaps = np.zeros((0, 2), int)
        self._closed_seconds = np.zeros(track_count)
        self._peak_powers = np.zeros(track_count)
        self._noise_floor = np.inf
        # The times of the first and last active frames of each track's open turn, or NaN.
        self._open_starts = np.full(track_count, np.nan)
        self._open_ends = np.full(track_count, np.nan)

    @property
    def speech_seconds(self) -> Array:
        """Each track's total duration of turns, including an open one."""
        return np.asarray(self._closed_seconds + np.nan_to_num(self._open_ends - self._open_starts))

    @property
    def is_speaking(self) -> Array:
        """Whether each track was active within the last `MIN_TURN_SECONDS`."""
        return np.asarray(self._next_frame_seconds - self._open_ends < MIN_TURN_SECONDS)

    @property
    def _next_frame_seconds(self) -> float:
        return (self._next_position + self._lost_count) / self._samplerate

    def push_frames(self, track_weights: Array, track_powers: Array) -> None:
        """Process the next frames' mixture weights and powers, each (frames, tracks)."""
        hop_seconds = self._hop_samples / self._samplerate
        peak_decay = math.exp(-PEAK_DECAY_NEPERS_PER_SECOND * hop_seconds)
        floor_rise = math.exp(FLOOR_RISE_NEPERS_PER_SECOND * hop_seconds)
        for weights, powers in zip(track_weights.tolist(), track_powers.tolist(), strict=True):
            position = self._next_position
            while len(self._pending_gaps) and self._pending_gaps[0, 0] <= position:
                self._lost_count += int(self._pending_gaps[0, 1])
                self._pending_gaps = self._pending_gaps[1:]
            time = self._next_frame_seconds
            self._next_position += self._hop_samples
            if position < 0:
                continue
            np.maximum(peak_decay * self._peak_powers, powers, out=self._peak_powers)
            peaks = self._peak_powers.tolist()
            total = sum(powers)
            # The lower bound keeps a dropout from setting the floor.
            self._noise_floor = max(min(floor_rise * self._noise_floor, total), 1e-7 * max(peaks))
            is_above_floor = total > NOISE_FLOOR_FACTOR * self._noise_floor
            for track, open_end in enumerate(self._open_ends.tolist()):
                if time - open_end - hop_seconds > MAX_PAUSE_SECONDS:
                    self._close_turn(track)
                if (
                    is_above_floor
                    and weights[track] > MIN_MIXTURE_WEIGHT
                    and powers[track] > MIN_PEAK_POWER_FRACTION * peaks[track]
                ):
                    self._open_ends[track] = time
                    if math.isnan(self._open_starts[track]):
                        self._open_starts[track] = time

    def add_gap(self, position: int, lost_count: int) -> None:
        """Record that samples were lost before `position`, which no frame centre has reached."""
        self._pending_gaps = np.vstack([self._pending_gaps, [position, lost_count]])

    def close_turns(self) -> None:
        for track in range(len(self._open_starts)):
            self._close_turn(track)

    def _close_turn(self, track: int) -> None:
        turn = Turn(track, float(self._open_starts[track]), float(self._open_ends[track]))
        if turn.end - turn.start >= MIN_TURN_SECONDS:
            self.pending_turns.append(turn)
            self._closed_seconds[track] += turn.end - turn.start
        self._open_starts[track] = self._open_ends[track] = np.nan
