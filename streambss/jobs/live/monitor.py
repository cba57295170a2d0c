"""Playback of one signal, which the user can switch while the stream runs."""

import warnings
from contextlib import ExitStack

import numpy as np

from streambss.block import Array
from streambss.errors import DeviceError, InputWarning
from streambss.io.devices import portaudio
from streambss.io.devices.speakers import Speakers

#: The selection that plays the first input channel. Outputs are numbered from 1.
INPUT_SELECTION = 0


class Monitor(ExitStack):
    """Plays the signal `selection`, which any thread may set. None is silence.

    The speakers open at the first selection. If they fail, the run continues without them.
    """

    def __init__(self, device: int | str | None, samplerate: float, selection: int | None) -> None:
        super().__init__()
        self.selection = selection
        self._device, self._samplerate = device, samplerate
        self._previous_selection: int | None = None
        self._speakers: Speakers | None = None
        if selection is not None or device is not None:
            self._speakers = self._find_speakers()
        self._is_open = False

    @property
    def delay_seconds(self) -> float:
        """The delay that playback adds."""
        return (
            self._speakers.latency_seconds if self._speakers and self.selection is not None else 0.0
        )

    def play_samples(self, inputs: Array, outputs: Array) -> None:
        """Play the selected column of `inputs` or `outputs`, which have the same row count."""
        selection = self.selection
        if selection is None and self._previous_selection is None:
            return
        signals = np.column_stack([inputs[:, 0], outputs])
        previous, current = (
            0.0 if column is None else signals[:, column]
            for column in (self._previous_selection, selection)
        )
        # Crossfade over the block, because a step would click.
        samples = previous + np.linspace(0, 1, len(signals)) * (current - previous)
        self._previous_selection = selection
        try:
            self._speakers = self._speakers or self._find_speakers()
            if not self._is_open:
                self.enter_context(self._speakers)
                self._is_open = True
            self._speakers.play(samples[:, None], live=True)
        except DeviceError as error:
            self.close()
            self.selection = self._previous_selection = self._speakers = None
            self._is_open = False
            warnings.warn(f"{error}; continuing without playback", InputWarning, stacklevel=2)

    def _find_speakers(self) -> Speakers:
        device = portaudio.find_device(self._device, "output")
        return Speakers(device, self._samplerate, min(2, device.max_channels))
