"""The separation flags of a job, as plain values that do not depend on the input."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from streambss.errors import InputError

# The command imports this module to declare its flags, so it loads no numerical code.
if TYPE_CHECKING:
    from streambss.io.devices.capture import Capture
    from streambss.io.recording import ChannelPick, Recording
    from streambss.pipeline.settings import Contrast, MixingOption, SeparationSettings
    from streambss.stages.stage import HalfLife
    from streambss.stages.whitener import SourceCount


@dataclass(frozen=True)
class Seconds:
    """A duration that becomes a sample count once the sample rate is known."""

    value: float


@dataclass(frozen=True)
class Settings:
    """The arguments of `Separation`, and `model`, the path of a saved separator to start from."""

    n_sources: SourceCount = None
    contrast: Contrast = "auto"
    half_life: HalfLife | Seconds = "auto"
    mixing: MixingOption = "auto"
    highpass: float | None = None
    model: Path | None = None

    def __post_init__(self) -> None:
        learning_settings = (self.n_sources, self.contrast, self.half_life, self.highpass)
        if self.model and learning_settings != (None, "auto", "auto", None):
            raise InputError(
                "a model keeps the --sources, --contrast, --half-life and --highpass that it was "
                "learned with; omit those, or omit --model"
            )

    def resolve_settings(self, samplerate: float | None, *, fixed: bool) -> SeparationSettings:
        """Return the settings for a stream at `samplerate`, with the model loaded."""
        from streambss.pipeline.settings import SeparationSettings, load_model

        half_life = self.half_life
        if isinstance(half_life, Seconds):
            if samplerate is None:
                raise InputError(
                    f"--half-life {half_life.value:g}s needs a sample rate, and this input has "
                    "none; give --samplerate, or the half-life in samples"
                )
            half_life = half_life.value * samplerate
        return SeparationSettings(
            self.n_sources,
            self.contrast,
            half_life,
            self.mixing,
            highpass=self.highpass,
            fixed=fixed,
            separator=load_model(self.model) if self.model else None,
        )

    def open_input[Input: (Recording, Capture)](
        self, open_channels: Callable[[ChannelPick], Input], pick: ChannelPick
    ) -> Input:
        """Open the input, picking the model's channels if the default pick would give others.

        That happens when an electrode is marked bad, or is stuck, in only one of two recordings.
        """
        from streambss.model import open_model

        source = open_channels(pick)
        header = source.origin.header
        if pick is not None or not (self.model and header.names):
            return source
        with open_model(self.model) as stored:
            model_names = tuple(map(str, stored.metadata["channel_names"] or ()))
        default_names = {header.names[column] for column in header.channels}
        if model_names and default_names != set(model_names) <= set(header.names):
            return open_channels(model_names)
        return source
