"""The stages as generators over any iterable of arrays."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from numpy.typing import ArrayLike

from streambss._util.closing import ClosingIterator
from streambss.block import Block, Gaps, create_output_block, iter_blocks
from streambss.contrasts.choices import ContrastName
from streambss.diagnostics import warn_problems
from streambss.matrix.assessment import assess_outputs
from streambss.stages.covariance import Covariance
from streambss.stages.refiner import Refiner
from streambss.stages.stage import HalfLife, Stage
from streambss.stages.validation import SourceCount, check_gaps, check_state_settings
from streambss.stages.whitener import Whitener


class StageIterator(ClosingIterator[Block]):
    """The output blocks of a stage.

    A stage that is given another's iterator before that has started is *fused* with it: it takes
    over that stage and its source, and the chain runs as one matrix. Any other iterable is input.
    """

    def __init__(
        self,
        blocks: Iterable[ArrayLike],
        stage: Stage,
        gaps: Gaps | None,
        requested: dict[str, object],
    ) -> None:
        if gaps is not None:
            check_gaps(gaps)
        check_state_settings(requested, stage.get_settings())
        self.source, self.state, self.gaps = iter_blocks(blocks), stage, gaps
        self.has_started = False
        if (
            isinstance(blocks, StageIterator)
            and not blocks.has_started
            and stage.attach_to(blocks.state)
        ):
            self.source, self.gaps = blocks.source, gaps or blocks.gaps
        super().__init__(self._process_blocks(), blocks)

    def __next__(self) -> Block:
        self.has_started = True
        return super().__next__()

    def _process_blocks(self) -> Iterator[Block]:
        stage, block = self.state, None
        for block in self.source:
            gaps = self.gaps or block.origin.gaps
            data = stage.process(block.data, gaps)
            result = create_output_block(block, data, stage.unmixing, stage.mean)
            if gaps != block.origin.gaps:  # A later stage must accept the same gaps.
                result.origin = replace(block.origin, gaps=gaps)
            if isinstance(stage, Covariance):
                result.channel_names = block.channel_names
            yield result
        if isinstance(stage, Refiner) and block is not None:
            warn_problems(assess_outputs(stage, block.channel_names).problems)


def covariance(
    blocks: Iterable[ArrayLike],
    half_life: HalfLife = "auto",
    *,
    gaps: Gaps | None = None,
    state: Covariance | None = None,
) -> StageIterator:
    """Track the running mean and covariance, and yield the blocks minus the mean.

    Parameters
    ----------
    blocks : iterable of Block or of array-like of shape (samples, channels)
    half_life : float or "auto"
        The number of samples after which a sample has half its weight.
    gaps : {"raise", "keep", "impute"}, optional
        As for `Separator`. The default is the source's own, which is "raise" for bare arrays.
    state : Covariance, optional
        A stage to use in place of a new one. It outlives the generator.

    Yields
    ------
    Block of shape (samples, channels)
    """
    return StageIterator(blocks, state or Covariance(half_life), gaps, {"half_life": half_life})


def whiten(
    blocks: Iterable[ArrayLike], *, gaps: Gaps | None = None, state: Whitener | None = None
) -> StageIterator:
    """Yield uncorrelated outputs of unit variance. Directions without signal give zeros.

    Parameters
    ----------
    blocks, gaps
        As for `covariance`.
    state : Whitener, optional

    Yields
    ------
    Block of shape (samples, channels)
    """
    return StageIterator(blocks, state or Whitener(), gaps, {})


def project(
    blocks: Iterable[ArrayLike],
    n_sources: SourceCount = "auto",
    *,
    gaps: Gaps | None = None,
    state: Whitener | None = None,
) -> StageIterator:
    """Whiten within the strongest principal components.

    Parameters
    ----------
    blocks, gaps
        As for `covariance`.
    n_sources : int, "auto" or None
        The number of components, or "auto" for those above the gap in the eigenvalues.
    state : Whitener, optional

    Yields
    ------
    Block of shape (samples, n_sources), or (samples, channels) unless `n_sources` is an int
    """
    return StageIterator(blocks, state or Whitener(n_sources), gaps, {"n_sources": n_sources})


def refine(
    blocks: Iterable[ArrayLike],
    contrast: ContrastName = "auto",
    *,
    gaps: Gaps | None = None,
    state: Refiner | None = None,
) -> StageIterator:
    """Yield the sources, and warn at the end if some are not separated.

    Parameters
    ----------
    blocks, gaps
        As for `covariance`.
    contrast : {"auto", "linf", "infomax"}
        With no whitener before it, "linf" rotates the input without whitening it.
    state : Refiner, optional

    Yields
    ------
    Block of shape (samples, outputs)
    """
    return StageIterator(blocks, state or Refiner(contrast), gaps, {"contrast": contrast})
