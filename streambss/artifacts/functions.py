"""The public functions: `find` for a recording, and `remove` for any stream."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from numpy.typing import ArrayLike

from streambss._util.closing import ClosingIterator
from streambss.artifacts.artifact import Artifact
from streambss.artifacts.inputs import get_default_names
from streambss.artifacts.remover import ArtifactRemover
from streambss.block import Block, iter_blocks
from streambss.errors import InputError
from streambss.io.checks import check_samplerate
from streambss.io.formats.mne_reader import mask_bad_spans
from streambss.io.recording import Recording
from streambss.matrix.separator import Separator
from streambss.processor import describe_stream, process_blocks, process_stream


def find(
    recording: Recording,
    separator: Separator | None = None,
    names: Sequence[str] | None = None,
    *,
    events: bool = True,
) -> list[Artifact]:
    """Return the artefacts of a recording, as `streambss.clean` would correct them.

    Parameters
    ----------
    recording : Recording
        From `read`. With ``carry_unpicked=True``, EOG and ECG channels help even if they are not
        picked.
    separator : Separator, optional
        One that was fitted to those channels. Each artefact then lists its `sources`.
    names : sequence of str, optional
        Any of "blinks", "eyes", "heart", "mains", "muscle", "bad-channels" and "like:CHANNEL".
        By default blinks, heart and mains.
    events : bool, default True
        Read the recording a second time, to list each interval and measure the variance. Without
        that, "muscle" and "bad-channels" are not found.

    Returns
    -------
    list of Artifact
    """
    if not recording.rereadable:
        raise InputError("find reads its recording twice, and a pipe can be read only once")
    if (first := next(iter(recording), None)) is None:
        return []
    info = describe_stream(first)
    remover = ArtifactRemover(
        get_default_names(info) if names is None else _as_names(names),
        unmixing=None if separator is None else separator.components_,
        keeps_events=True,
    )
    remover.analyze_recording(info, lambda: map(mask_bad_spans, recording))
    remover.configure_stream(info)
    if events and remover.names:
        deque(process_blocks(remover, recording), maxlen=0)
    artifacts = [each for each in remover.get_diagnostics().artifacts if isinstance(each, Artifact)]
    return artifacts if events else [replace(each, variance_removed=None) for each in artifacts]


def remove(
    blocks: Iterable[ArrayLike],
    drop: Iterable[str] | str,
    *,
    samplerate: float | None = None,
    channel_names: Sequence[str] | None = None,
) -> ClosingIterator[Block]:
    """Yield a stream's channels minus some artefacts, as ``streambss live --drop`` does.

    Samples pass unchanged until an artefact has been detected. For a file, `streambss.clean`
    corrects it from the first sample.

    Parameters
    ----------
    blocks : iterable of Block or of array-like of shape (samples, channels)
        NaN marks a gap.
    drop : str or iterable of str
        As `names` of `find`.
    samplerate : float, optional
    channel_names : sequence of str, optional
        These two replace the blocks' own. Bare arrays need the sample rate.

    Returns
    -------
    iterator of Block of shape (samples, channels)
        With the input's `start` indices and carried columns.
    """
    remover = ArtifactRemover(_as_names(drop))
    check_samplerate(samplerate)

    def describe_block(block: Block) -> Block:
        if channel_names is not None and block.data.shape[1:] != (len(channel_names),):
            raise InputError(
                f"channel_names has {len(channel_names)} names, but a block has shape "
                f"{block.data.shape}; expected one name for each column"
            )
        return replace(
            block,
            samplerate=samplerate or block.samplerate,
            channel_names=block.channel_names if channel_names is None else tuple(channel_names),
            origin=replace(block.origin, gaps="keep"),
        )

    return ClosingIterator(
        process_stream(remover, map(describe_block, iter_blocks(blocks))), blocks
    )


def _as_names(names: Iterable[str] | str) -> Iterable[str]:
    return [names] if isinstance(names, str) else names
