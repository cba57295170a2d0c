"""The complete learning state of a refiner as named arrays, for exact continuation.

The keys are listed here, so renaming an attribute does not change them. Every shape is checked
against the dimensions that the other arrays have, since the kernels do not check bounds.
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from operator import attrgetter

import numpy as np

from streambss.block import Array
from streambss.contrasts.newton import PLANE_COUNT
from streambss.contrasts.representations import Detrending
from streambss.diagnostics import KINDS
from streambss.errors import InputError
from streambss.stages.refiner import Refiner
from streambss.stages.reservoir import Segment
from streambss.stages.scheduler import Target
from streambss.stages.screening import EVENT_COUNT
from streambss.stages.solver import SolverJob

# Stored key: (attribute path, dimensions). A scalar has no dimensions. "c" is the channel count,
# "w" the output width, "m" the estimate's output count, and "*" any length.
_FIELDS: dict[str, tuple[str, tuple[str | int, ...]]] = {
    "input/sample_count": ("collector.sample_count", ()),
    "input/gap_count": ("collector.gap_count", ()),
    "input/has_float32": ("collector.has_float32", ()),
    "input/last_values": ("collector.detector.last_values", ("c",)),
    "input/run_lengths": ("collector.detector.run_lengths", ("c",)),
    "input/is_missing": ("collector.is_missing", ("c",)),
    "input/imputed_energies": ("collector.imputed_energies", ("c",)),
    "window/length": ("collector.window_length", ()),
    "window/remaining_samples": ("collector.remaining_samples", ()),
    "window/rows_per_sample": ("collector.rows_per_sample", ()),
    "window/has_gaps": ("collector.has_gaps", ()),
    "screening/events": ("collector.screener.events", ("c", EVENT_COUNT)),
    "screening/signal_count": ("collector.screener.signal_count", ()),
    "screening/clipped_counts": ("collector.screener.clipped_counts", ("c",)),
    "screening/quantization_steps": ("collector.screener.quantization_steps", ("c",)),
    "covariance/matrix": ("covariance.matrix", ("c", "c")),
    "covariance/centre": ("covariance.centre", ("c",)),
    "covariance/weight": ("covariance.weight", ()),
    "covariance/learned_count": ("covariance.learned_count", ()),
    "covariance/mean": ("covariance.transform.mean", ("c",)),
    "whitener/unmixing": ("whitener.transform.unmixing", ("w", "c")),
    "whitener/mean": ("whitener.transform.mean", ("c",)),
    "whitener/is_live": ("whitener.is_live", ("w",)),
    "whitener/rank": ("whitener.rank", ()),
    "whitener/noise": ("whitener.noise", ("c",)),
    "whitener/pending_count": ("whitener.pending_count", ()),
    "estimate/unmixing": ("outputs.estimate.unmixing", ("m", "c")),
    "estimate/derivatives": ("outputs.estimate.derivatives", (PLANE_COUNT, "m", "m")),
    "estimate/dependence_sums": ("outputs.estimate.dependence_sums", (3, "m", "m")),
    "estimate/variance": ("outputs.estimate.variance", ("m", "m")),
    "estimate/delayed_fractions": ("outputs.estimate.delayed_fractions", ("m",)),
    "estimate/kinds": ("outputs.estimate.kinds", ("m",)),
    "estimate/is_dependent": ("outputs.estimate.is_dependent", ("m",)),
    "estimate/is_tracked": ("outputs.estimate.is_tracked", ("m", 2)),
    "estimate/extreme_samples": ("outputs.estimate.extreme_samples", ("*", "c")),
    "estimate/sample_count": ("outputs.estimate.sample_count", ()),
    "estimate/bounds_sample_count": ("outputs.estimate.bounds_sample_count", ()),
    "estimate/detrending": ("outputs.estimate.detrending", ()),
    "estimate/uses_bins": ("outputs.estimate.uses_bins", ()),
    "outputs/unmixing": ("transform.unmixing", ("w", "c")),
    "outputs/mean": ("transform.mean", ("c",)),
    "outputs/mixing": ("outputs.mixing", ("c", "m")),
    "outputs/indices": ("outputs.indices", ("m",)),
    "outputs/is_live": ("outputs.is_live", ("m",)),
    "outputs/gains": ("outputs.gains", ("m",)),
    "outputs/variances": ("outputs.variances", ("m",)),
    "outputs/active_counts": ("outputs.active_counts", ("m",)),
    "outputs/reference": ("reference", (2, "*", "c")),
    "limiter/ceilings": ("limiter.ceilings", ("w",)),
    "limiter/overloads": ("limiter.overloads", ("w",)),
    "limiter/has_peaks": ("limiter.has_peaks", ()),
    "limiter/is_recovering": ("limiter.is_recovering", ()),
    "change/log_information": ("detector.log_information", ()),
    "change/trend_moments": ("detector.trend_moments", (3, "m", "m")),
    "change/shapes": ("detector.shapes", ("m",)),
    "change/probe_count": ("probe_count", ()),
    "change/alarm_rate": ("detector.alarm_rate", ()),
    "change/count": ("change_count", ()),
    "change/mismatch_count": ("scheduler.mismatch_count", ()),
    "change/faint_count": ("scheduler.faint_count", ()),
    "change/fitted_index": ("fitted_index", ()),
    "schedule/age": ("scheduler.age", ()),
    "schedule/next_solve_age": ("scheduler.next_solve_age", ()),
    "schedule/verify_start": ("scheduler.verify_start", ()),
    "schedule/verify_length": ("scheduler.verify_length", ()),
    "schedule/is_routine": ("scheduler.is_routine", ()),
    "schedule/target": ("scheduler.target", ()),
    "schedule/recent_sources": ("scheduler.recent_sources", ("c", "*")),
}
_FILTER_FIELDS: dict[str, tuple[str, tuple[str | int, ...]]] = {
    "highpass/delays": ("collector.filter.delays", (2, "c", 2)),
    "highpass/first_sample": ("collector.filter.first_sample", ("c",)),
}


def _get_fields(refiner: Refiner) -> dict[str, tuple[str, tuple[str | int, ...]]]:
    return _FIELDS | _FILTER_FIELDS if refiner.covariance.highpass else _FIELDS


def get_state(refiner: Refiner) -> dict[str, Array]:
    """Return a copy of the state of `refiner`, which must have been given a block."""
    state = {
        key: np.array(attrgetter(path)(refiner)) for key, (path, _) in _get_fields(refiner).items()
    }
    no_samples = np.zeros((refiner.channel_count, 0))
    state["window/samples"] = np.hstack([no_samples, *refiner.collector.blocks])
    for name, reservoir in (
        ("history", refiner.scheduler.history),
        ("recent", refiner.scheduler.recent),
    ):
        segments = reservoir.segments
        state[f"{name}/samples"] = np.hstack([no_samples, *(each.samples for each in segments)])
        state[f"{name}/segments"] = np.reshape(
            [(each.start, each.key, each.samples.shape[1]) for each in segments], (-1, 3)
        )
        state[f"{name}/max_key"] = np.array(reservoir.max_key)
    if job := refiner.scheduler.job:
        state |= {"job/samples": job.samples.copy(), "job/start": job.start.copy()}
        state["job/counters"] = np.array([job.due_index, job.step_count])
    return state


def restore_state(refiner: Refiner, state: Mapping[str, Array]) -> Refiner:
    """Load the result of `get_state` into a new `refiner` with the same settings, and return it.

    Raise an `InputError` or a `KeyError` if `state` is inconsistent or incomplete.
    """
    (width, channel_count), count = state["outputs/unmixing"].shape, len(state["outputs/indices"])
    sizes = {"c": channel_count, "w": width, "m": count}

    def read_array(
        key: str, dimensions: tuple[str | int, ...], dtype: type | np.dtype = float
    ) -> Array:
        array, expected = state[key], [sizes.get(str(size), size) for size in dimensions]
        if array.ndim != len(expected) or any(
            size not in ("*", actual) for size, actual in zip(expected, array.shape, strict=True)
        ):
            raise InputError(
                f"the stored array {key!r} has shape {array.shape}; expected {expected}"
            )
        return np.array(array, dtype, order="C")

    refiner.allocate_state(channel_count, width)
    for key, (path, dimensions) in _get_fields(refiner).items():
        owner_path, _, name = path.rpartition(".")
        owner = attrgetter(owner_path)(refiner) if owner_path else refiner
        array = read_array(key, dimensions, np.asarray(getattr(owner, name)).dtype)
        setattr(owner, name, array if dimensions else array.item())
    pending = read_array("window/samples", ("c", "*"))
    refiner.collector.blocks = [pending] if pending.size else []
    for name, reservoir in (
        ("history", refiner.scheduler.history),
        ("recent", refiner.scheduler.recent),
    ):
        samples, (starts, keys, lengths) = (
            read_array(f"{name}/samples", ("c", "*")),
            read_array(f"{name}/segments", ("*", 3)).T,
        )
        spans = pairwise(accumulate(map(int, lengths), initial=0))
        reservoir.max_key = float(state[f"{name}/max_key"])
        reservoir.segments = [
            Segment(int(start), key, samples[:, slice(*span)])
            for start, key, span in zip(starts, keys.tolist(), spans, strict=True)
        ]
    if "job/samples" in state:
        due_index, step_count = read_array("job/counters", (2,), int).tolist()
        refiner.scheduler.job = SolverJob(
            read_array("job/samples", ("c", "*")),
            read_array("job/start", ("*", "c")),
            due_index,
            step_count,
        )
    outputs = refiner.outputs
    if not (
        refiner.samples_until_update > 0
        and np.isin(outputs.indices, range(width)).all()
        and np.isin(outputs.estimate.kinds, range(len(KINDS))).all()
        and outputs.estimate.detrending in Detrending
        and refiner.scheduler.target in Target
    ):
        raise InputError("the stored state has a counter or an index that is out of range")
    return refiner
