"""One matrix for a whole recording, as map and reduce over its partitions.

The first pass pools the covariance and draws a bounded sample, on which the sources are found. The
sample is drawn again if it is unrepresentative. If the recording is longer than the sample, a last
pass sums the measurements of all partitions for one tracking step. A partition can be read in any
process, and only its sums are sent back.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from streambss._util.linalg import compute_output_variances
from streambss.block import Array, Gaps, check_shape
from streambss.contrasts.choices import CONTRASTS
from streambss.contrasts.estimate import SILENT_ACTIVITY, Estimate, Measurement, run_steps
from streambss.contrasts.max_abs import select_extreme_samples
from streambss.contrasts.representations import SEGMENT_SAMPLES
from streambss.contrasts.tracking import limit_influence, measure_window
from streambss.errors import InputError
from streambss.matrix.partitions import Partition, PartitionMapper, PartitionReader
from streambss.stages.change import ChangeDetector
from streambss.stages.covariance import Covariance
from streambss.stages.outputs import Outputs, find_residual_outputs
from streambss.stages.permutation import rank_outputs
from streambss.stages.refiner import Refiner
from streambss.stages.reservoir import Segment, SegmentReservoir, get_capacity
from streambss.stages.solver import compute_start, find_failed_channels, solve_window
from streambss.stages.windows import Window, WindowCollector

# The sample is drawn again if it has less than this fraction of the power in some direction.
MIN_SAMPLED_POWER = 0.5
# No output is settled if the matrix does not fit this fraction of the recording.
MAX_MISMATCH_FRACTION = 0.15


class _Summary(NamedTuple):
    """What the first pass keeps of a partition. `moments` are the arguments of `add_moments`."""

    moments: tuple[float, Array, Array, Array]
    segments: list[Segment]
    counters: WindowCollector


def check_length(sample_count: int, channel_count: int) -> None:
    if sample_count < channel_count:
        raise InputError(
            f"{sample_count} samples are too few to fit {channel_count} channels; "
            "if the array is (channels, samples), transpose it"
        )


def _summarize_partition(
    gaps: Gaps,
    highpass: float | None,
    partition_count: float,
    rare: Array | None,
    partition: Partition,
) -> _Summary:
    """Pool the moments, and draw segments: preferably those that are loud in the rows of `rare`."""
    reader, covariance = PartitionReader(partition, gaps, highpass), Covariance()
    sample_count, channel_count = reader.samples.shape
    covariance.allocate_state(channel_count)
    covariance.learned_count, capacity = (
        partition.number * sample_count,
        get_capacity(channel_count, channel_count),
    )
    max_key = 2 * capacity / max(partition_count * sample_count, 1)
    reservoir = SegmentReservoir(max_key)
    for start, window in reader:
        covariance.learn_window(window)
        if covariance.weight == window.length:  # Any earlier samples were a startup transient.
            reservoir = SegmentReservoir(max_key)
        priorities: Array | float = 1.0
        if rare is not None:
            powers = np.square(rare @ window.samples).mean(axis=0)
            priorities = (
                1
                + np.add.reduceat(powers, range(0, window.length, SEGMENT_SAMPLES))
                / SEGMENT_SAMPLES
            ) / 2
        reservoir.add_window(window, start, capacity, priorities)
    return _Summary(
        (covariance.weight, covariance.centre, covariance.matrix, covariance.mean),
        reservoir.segments,
        reader.collector,
    )


def _measure_partition(
    gaps: Gaps,
    highpass: float | None,
    contrast: str,
    outputs: Outputs,
    centre: Array,
    partition: Partition,
) -> tuple[Measurement, int]:
    """Return the sum of the windows' measurements, and the number of samples that do not fit."""
    estimate, fit_scores = outputs.estimate, CONTRASTS[contrast].fit_scores
    total, mismatch_count, detector = (
        estimate.create_empty_measurement(),
        0,
        ChangeDetector(estimate),
    )
    for _, window in PartitionReader(partition, gaps, highpass):
        powers, activities = outputs.measure_activities(window, centre)
        is_active = activities > SILENT_ACTIVITY
        if window.length >= SEGMENT_SAMPLES and is_active.any() and not window.is_clipped:
            measurement = measure_window(
                estimate, window.samples, window.mean, centre, is_active, fit_scores
            )
            mismatch_count += window.length * detector.detect_mismatch(
                estimate, measurement, powers
            )
            limit_influence(measurement)
            total = _add_measurements(estimate, total, measurement)
    return total, mismatch_count


def _add_measurements(estimate: Estimate, first: Measurement, second: Measurement) -> Measurement:
    extremes = np.vstack([first.extreme_samples, second.extreme_samples])
    return Measurement(
        first.sample_count + second.sample_count,
        first.derivatives + second.derivatives,
        first.dependence_sums + second.dependence_sums,
        select_extreme_samples(extremes, estimate.unmixing, estimate.is_tracked),
    )


def _draw_sample(
    refiner: Refiner, map_partitions: PartitionMapper, gaps: Gaps, partition_count: int
) -> Window | None:
    """Pool the moments into `refiner`, and return a sample of the recording if it has a signal."""
    whitener, covariance, reservoir = refiner.whitener, refiner.covariance, SegmentReservoir(1e300)
    summarize = partial(_summarize_partition, gaps, covariance.highpass)
    for summary in map_partitions(partial(summarize, partition_count, None)):
        channel_count = len(summary.moments[1])
        if not refiner.channel_count:
            refiner.allocate_state(channel_count)
        check_shape((0, channel_count), refiner.channel_count)
        if summary.moments[0]:
            covariance.add_moments(*summary.moments)
        refiner.collector.add_counters(summary.counters)
        reservoir.add_segments(
            summary.segments, capacity := get_capacity(channel_count, channel_count)
        )
    if not refiner.channel_count:
        raise InputError("there are no samples to fit")
    check_length(refiner.collector.sample_count, refiner.channel_count)
    covariance.learned_count = int(covariance.weight)

    def draw_again(rare: Array | None) -> SegmentReservoir:
        usable_count = partition_count * covariance.weight / refiner.collector.sample_count
        reservoir = SegmentReservoir(1e300)
        for summary in map_partitions(partial(summarize, usable_count, rare)):
            reservoir.add_segments(summary.segments, capacity)
        return reservoir

    def join_segments(reservoir: SegmentReservoir) -> Window:
        if reservoir.sample_count == covariance.weight:
            reservoir.max_key = np.inf
        return Window(reservoir.concatenate_samples())

    if 2 * reservoir.sample_count < min(capacity, covariance.weight):  # Most is silence or gaps.
        reservoir = draw_again(None)
    if not reservoir.segments:
        return None
    whitener.estimate_noise((sample := join_segments(reservoir)).samples)
    if not len(basis := whitener.basis):
        return None
    if reservoir.sample_count > (capacity := get_capacity(len(basis), channel_count)):
        del sample
        reservoir.add_segments([], capacity)
        sample = join_segments(reservoir)
    if sample.length < covariance.weight:
        values, vectors = np.linalg.eigh(basis @ sample.covariance @ basis.T)
        if len(rare := vectors.T[values < MIN_SAMPLED_POWER] @ basis):  # A source is seldom active.
            sample = join_segments(draw_again(rare))
    return sample


def fit_refiner(
    refiner: Refiner,
    map_partitions: PartitionMapper,
    gaps: Gaps,
    partition_count: int = 1,
    refines: bool = True,
) -> None:
    """Fit a new `refiner` to a recording, with the strongest source first and no unused outputs.

    `partition_count`, if known, reduces the sample that each partition sends. Without `refines`,
    the last pass is omitted, which does not affect the order of the outputs.
    """
    if (sample := _draw_sample(refiner, map_partitions, gaps, partition_count)) is None:
        return
    whitener, covariance = refiner.whitener, refiner.covariance
    is_failed = find_failed_channels(sample)
    refiner.collector.imputed_energies[is_failed] = covariance.weight
    start = compute_start(whitener, sample, covariance.matrix, is_failed)
    solution = run_steps(solve_window(refiner.contrast, sample, start))
    estimate, is_live, mismatch_count = solution.estimate, ~find_residual_outputs(solution), 0
    if not is_live.all():
        estimate = Estimate.create_unknown(estimate.unmixing[is_live])
        estimate.kinds = solution.estimate.kinds[is_live]
    ranks = rank_outputs(estimate.unmixing, covariance.matrix)
    outputs = Outputs.create_unit(estimate, solution.mixing[:, is_live], ranks)
    if refines and sample.length < covariance.weight and len(ranks) > 1:
        total = estimate.create_empty_measurement()
        measure = partial(
            _measure_partition,
            gaps,
            covariance.highpass,
            refiner.contrast,
            outputs,
            covariance.centre,
        )
        for measurement, count in map_partitions(measure):
            total, mismatch_count = (
                _add_measurements(estimate, total, measurement),
                mismatch_count + count,
            )
        # The sample is among the partitions. Its curvature remains, for sources slower than a
        # window.
        estimate.dependence_sums[:], estimate.extreme_samples = 0, total.extreme_samples[:0]
        estimate.bounds_sample_count = 0
        CONTRASTS[refiner.contrast].update(estimate, total, covariance.centre, covariance.matrix)
    estimate.sample_count = outputs.active_counts[:] = covariance.weight
    estimate.rescale(compute_output_variances(estimate.unmixing, covariance.matrix) ** -0.5)
    is_mismatched = mismatch_count > MAX_MISMATCH_FRACTION * covariance.weight
    refiner.set_fitted_outputs(outputs, len(ranks), mismatch_count * is_mismatched)
