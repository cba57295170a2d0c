"""The settings of a separation, and the processors that they describe."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal, get_args

from streambss import model
from streambss.block import Gaps
from streambss.errors import InputError
from streambss.matrix.processor import FitFunction, FixedMatrixProcessor, MatrixProcessor
from streambss.matrix.separator import Separator
from streambss.pipeline.lookahead import LookaheadProcessor, get_default_lookahead
from streambss.processor import StreamInfo
from streambss.room.separator import MAX_MICROPHONES, MAX_SAMPLERATE, RoomSeparator
from streambss.room.stream import RoomProcessor, check_lookahead
from streambss.room.turns import Turn
from streambss.stages.stage import HalfLife, check_state_settings
from streambss.stages.whitener import SourceCount

MixingOption = Literal["auto", "instant", "room"]
Contrast = Literal["auto", "linf", "infomax"]
# The rate of telephony. A stream of unknown content at a lower rate is taken for sensor data.
MIN_AUDIO_SAMPLERATE = 8000
# The settings that a given separator brings with it.
SEPARATOR_SETTINGS = ("n_sources", "contrast", "half_life", "highpass")


def load_model(path: str | os.PathLike[str]) -> Separator | RoomSeparator:
    """Open a model file of either kind.

    Parameters
    ----------
    path : str or path-like
        A file that `Separator.save`, `RoomSeparator.save` or ``--save-model`` has written.

    Returns
    -------
    Separator or RoomSeparator
    """
    with model.open_model(path) as stored:
        return (RoomSeparator if stored.metadata["kind"] == "room" else Separator).load(stored)


@dataclass(frozen=True)
class SeparationSettings:
    """The validated arguments of `Separation`.

    After construction, `mixing` reflects any setting that implies one, and the settings in
    `SEPARATOR_SETTINGS` are those of `separator` if that is given.
    """

    n_sources: SourceCount = None
    contrast: Contrast = "auto"
    half_life: HalfLife = "auto"
    mixing: MixingOption = "auto"
    lookahead: int | None = None
    gaps: Gaps | None = None
    highpass: float | None = None
    fixed: bool = False
    separator: Separator | RoomSeparator | None = None

    def __post_init__(self) -> None:
        if self.mixing not in get_args(MixingOption):
            raise InputError(f"mixing is {self.mixing!r}; expected one of {get_args(MixingOption)}")
        check_lookahead(self.lookahead)
        if self.separator is None:
            Separator(self.n_sources, self.contrast, self.half_life, gaps=self.gaps or "raise")
        else:
            own = {name: getattr(self.separator, name, None) for name in SEPARATOR_SETTINGS}
            check_state_settings({name: getattr(self, name) for name in own}, own)
            vars(self).update({name: value for name, value in own.items() if value is not None})
        vars(self)["mixing"] = self._get_implied_mixing()

    def _get_implied_mixing(self) -> MixingOption:
        has_room = isinstance(self.separator, RoomSeparator)
        needs_matrix = (
            isinstance(self.separator, Separator)
            or (self.contrast, self.half_life, self.highpass) != ("auto", "auto", None)
            or self.gaps not in (None, "raise")
        )
        if needs_matrix and (has_room or self.mixing == "room"):
            raise InputError(
                "a room takes no matrix model, contrast, half-life, high-pass filter or gaps"
            )
        if has_room and self.mixing == "instant":
            raise InputError('the model holds a room, so mixing cannot be "instant"')
        return "instant" if needs_matrix else "room" if has_room else self.mixing

    def override_stream_info(self, input_info: StreamInfo) -> StreamInfo:
        """Return `input_info` with `gaps` applied. With lookahead, a stream is not live."""
        is_live = input_info.is_live and not self.lookahead
        return replace(input_info, gaps=self.gaps or input_info.gaps, is_live=is_live)

    def resolve_mixing(self, input_info: StreamInfo) -> MixingOption:
        """Return the mixing if the stream's metadata determines it, and otherwise "auto"."""
        if self.mixing != "auto":
            return self.mixing
        samplerate = input_info.samplerate or 0
        may_be_audio = input_info.is_audio or samplerate >= MIN_AUDIO_SAMPLERATE
        if not (may_be_audio and 0 < samplerate <= MAX_SAMPLERATE and input_info.gaps == "raise"):
            return "instant"
        # Live audio runs through a room until it is detected as instantaneous.
        if input_info.is_live and input_info.channel_count > MAX_MICROPHONES:
            return "instant"
        if isinstance(self.n_sources, Integral) and int(self.n_sources) > input_info.channel_count:
            return "room"  # No matrix gives more sources than channels.
        return "auto"

    def create_matrix_processor(
        self, input_info: StreamInfo, fit_separator: FitFunction = Separator.fit_blocks
    ) -> MatrixProcessor:
        """Return the processor for instantaneous mixing. `fit_separator` applies if `fixed`."""
        if isinstance(self.separator, Separator):
            separator = self.separator
        else:
            separator = Separator(
                self.n_sources,
                self.contrast,
                self.half_life,
                highpass=self.highpass,
                samplerate=input_info.samplerate,
            )
        if self.fixed:
            return FixedMatrixProcessor(separator, None if self.separator else fit_separator)
        lookahead = self.lookahead
        if lookahead is None:
            lookahead = 0 if input_info.is_live else get_default_lookahead(input_info.channel_count)
        return LookaheadProcessor(separator, lookahead) if lookahead else MatrixProcessor(separator)

    def create_room_processor(
        self,
        input_info: StreamInfo,
        select_dropped: Callable[[int], Sequence[int]] | None = None,
        on_turn: Callable[[Turn], None] | None = None,
    ) -> RoomProcessor:
        """Return the processor for convolutive mixing. The callables are `RoomProcessor`'s."""
        if isinstance(self.separator, RoomSeparator):
            separator = self.separator
            if separator.is_loaded:
                separator.rewind(low_delay=input_info.is_live)
        elif input_info.samplerate:
            separator = RoomSeparator(
                input_info.samplerate, self.n_sources, low_delay=input_info.is_live
            )
        else:
            raise InputError(
                "a room needs a sample rate, and the input has none; "
                "give --samplerate, or samplerate= in Python"
            )
        return RoomProcessor(
            separator,
            0 if input_info.is_live else self.lookahead,
            is_fixed=self.fixed,
            has_talkers=self.separator is not None,
            select_dropped=select_dropped,
            on_turn=on_turn,
        )
