"""The base class of the stages: emit through the current transform, and learn from windows."""

from abc import ABC, abstractmethod
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from streambss.block import Array, Gaps
from streambss.errors import InputError
from streambss.stages.transform import LinearTransform
from streambss.stages.validation import check_state_settings, validate_samples
from streambss.stages.windows import Window, WindowCollector

HalfLife = float | Literal["auto"]


def check_half_life(half_life: object) -> None:
    if not (half_life == "auto" or (isinstance(half_life, Real) and float(half_life) >= 1)):
        raise InputError(
            f'half_life must be "auto", math.inf or at least 1 sample, not {half_life!r}'
        )


class Stage(ABC):
    """A linear transform that is learned from the stream that passes through it.

    Each stage holds the stage before it, and its `transform` starts from the input channels. A
    chain of stages is therefore its last stage, and multiplies the samples by one matrix. All
    learning happens at fixed sample counts, so it does not depend on the lengths of the blocks.

    Attributes
    ----------
    channel_count : int
        0 until the first block has arrived.
    transform : LinearTransform
    collector : WindowCollector
        Shared by the stages of a chain.
    """

    channel_count = 0
    transform: LinearTransform
    collector: WindowCollector

    @abstractmethod
    def allocate_state(self, channel_count: int) -> None:
        """Prepare for a stream. The first block does so otherwise."""

    @abstractmethod
    def get_settings(self) -> dict[str, object]:
        """Return the settings of this stage and of those before it."""

    @abstractmethod
    def learn_window(self, window: Window) -> None:
        """Update the stages before this one, and then this one."""

    @abstractmethod
    def plan_window(self) -> tuple[float, int]:
        """Return the length of the next window, and the number of samples to skip before it."""

    def attach_to(self, earlier: Stage) -> bool:
        """Use `earlier` as the stage before this one. Return False if it is of the wrong type."""
        return False

    def _select_earlier[Earlier: Stage](self, own: Earlier, offered: Earlier) -> Earlier:
        """Return the stage to have before this one. A stage that has learned keeps its own."""
        kept, other = (own, offered) if self.channel_count else (offered, own)
        check_state_settings(other.get_settings(), kept.get_settings())
        return kept

    @property
    def unmixing(self) -> Array:
        """The matrix of `transform`, of shape (outputs, channels)."""
        return self.transform.unmixing

    @property
    def mean(self) -> Array:
        return self.transform.mean

    @property
    def samples_until_update(self) -> int:
        """The number of samples for which `transform` stays as it is."""
        return self.collector.remaining_samples

    def run_due_updates(self) -> None:
        """Do the work that is due after `samples_until_update` samples."""
        if (window := self.collector.take_window()) is not None:
            self.learn_window(window)
        self.collector.start_window(*self.plan_window())

    def limit_outputs(self, outputs: Array, peak: float) -> None:  # noqa: B027
        """Bound, in place, the outputs of samples that have not been learned from."""

    def process(self, samples: ArrayLike, gaps: Gaps = "raise") -> Array:
        """Return the outputs for (samples, channels), and learn from them."""
        return self._consume_block(samples, gaps, emits=True)

    def learn_block(self, samples: ArrayLike, gaps: Gaps = "raise") -> Array:
        """Learn from (samples, channels). Return them with any failed channels imputed."""
        return self._consume_block(samples, gaps, emits=False)

    def _consume_block(self, samples: ArrayLike, gaps: Gaps, emits: bool) -> Array:
        # The whole block is validated first, so that an error leaves the state unchanged.
        start = self.collector.sample_count if self.channel_count else 0
        block, is_gap = validate_samples(samples, self.channel_count or None, gaps, start)
        if not self.channel_count:
            self.allocate_state(block.shape[1])
        result = np.empty((len(block), len(self.unmixing)), block.dtype) if emits else block
        row, has_gaps = 0, is_gap is not None
        while row < len(block):
            length = self.samples_until_update
            rows, out = block[row : row + length], result[row : row + length]
            repaired = self.collector.add_rows(rows, gaps if has_gaps else None)
            if emits:
                self.limit_outputs(out, self.transform.write_outputs(repaired, out, True, has_gaps))
            elif repaired is not rows:
                result = block.copy() if result is block else result
                result[row : row + length] = repaired
            if len(rows) == length:
                self.run_due_updates()
            row += length
        return result
