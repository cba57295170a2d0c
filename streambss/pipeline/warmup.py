"""Compiling the kernels before a live stream starts, so that no call stalls once it has."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral

import numpy as np

from streambss.block import Array, Block, ChannelInfo
from streambss.pipeline.mixing_selection import MixingSelector
from streambss.pipeline.settings import SeparationSettings
from streambss.processor import StreamInfo
from streambss.room.features import MAX_MODELED_MICROPHONES

# A room's frame length is set in seconds, so a low rate reaches all its kernels with little work.
WARMUP_SAMPLERATE = 4000.0
# A bursty source keeps its level for one block, which is a syllable at that rate.
BLOCK_SAMPLES = 800
# Some kernels run only after a matrix has long been settled. A room is learned sooner.
LONG_BLOCK_COUNT, SHORT_BLOCK_COUNT = 150, 40
# More channels than this run the same kernels: it is one more than a room models.
MAX_WARMUP_CHANNELS = MAX_MODELED_MICROPHONES + 1


def _generate_bounded_mixture(channel_count: int) -> Iterator[Array]:
    """Yield bounded sources whose mixing is replaced once, and then silence."""
    rng = np.random.default_rng(0)
    for block_count in LONG_BLOCK_COUNT, SHORT_BLOCK_COUNT:
        mixing = rng.normal(size=(2, channel_count))
        for _ in range(block_count):
            yield rng.uniform(-1, 1, (BLOCK_SAMPLES, 2)) @ mixing
    yield np.zeros((BLOCK_SAMPLES, channel_count))


def _generate_dependent_mixture(channel_count: int) -> Iterator[Array]:
    """Yield dependent bounded sources, and then far louder ones that need double precision."""
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(2, channel_count))
    for _ in range(SHORT_BLOCK_COUNT // 2):
        sources = rng.uniform(-1, 1, (BLOCK_SAMPLES, 2))
        sources[::2, 1] = sources[::2, 0]
        yield sources @ mixing
    ill_conditioned = np.dot([[1.0, 1.0], [1.0, 1.01]], mixing)
    for _ in range(SHORT_BLOCK_COUNT):
        yield 100 * rng.choice([-1, 1], (BLOCK_SAMPLES, 2)) @ ill_conditioned


def _generate_delayed_mixture(channel_count: int) -> Iterator[Array]:
    """Yield bursty sources that reach each channel with a different delay."""
    rng = np.random.default_rng(0)
    for _ in range(SHORT_BLOCK_COUNT):
        first, second = rng.laplace(size=(2, BLOCK_SAMPLES)) * rng.random((2, 1)) ** 4
        delayed = [np.roll(first, k) + np.roll(second, -2 * k) for k in range(channel_count)]
        yield np.column_stack(delayed)


def warm_up_jit(settings: SeparationSettings, input_info: StreamInfo) -> None:
    """Run temporary separations with these `settings` on synthetic signals like the input."""
    if settings.fixed and settings.mixing == "instant":
        return  # A fixed matrix learns nothing, and an empty block compiles its only kernel.
    channel_count, n_sources = (
        min(input_info.channel_count, MAX_WARMUP_CHANNELS),
        settings.n_sources,
    )
    settings = replace(
        settings,
        n_sources=min(int(n_sources), MAX_WARMUP_CHANNELS)
        if isinstance(n_sources, Integral)
        else n_sources,
        mixing=settings.resolve_mixing(settings.override_stream_info(input_info)),
        highpass=settings.highpass and WARMUP_SAMPLERATE / 100,
        fixed=False,
        separator=None,
    )
    channels = (ChannelInfo(),) * channel_count
    input_info = replace(input_info, channels=channels, carried=(), samplerate=WARMUP_SAMPLERATE)
    for generate in (
        _generate_bounded_mixture,
        _generate_dependent_mixture,
        _generate_delayed_mixture,
    ):
        selector = MixingSelector(
            settings, settings.create_matrix_processor, settings.create_room_processor
        )
        selector.configure_stream(input_info)
        for index, samples in enumerate(generate(channel_count)):
            selector.push_block(Block(samples.astype(input_info.dtype), index * BLOCK_SAMPLES))
        selector.get_diagnostics()
