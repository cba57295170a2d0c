"""The diagnostics of a refiner's outputs."""

import math
from collections.abc import Sequence

import numpy as np

from streambss import diagnostics
from streambss.block import Array
from streambss.contrasts.estimate import compute_purities
from streambss.diagnostics import (
    KINDS,
    MAX_SETTLED_INTERFERENCE,
    MIN_LINKED_DEPENDENCE,
    Diagnosis,
    SeparationDiagnostics,
)
from streambss.stages.outputs import MAX_WEAK_FRACTION
from streambss.stages.refiner import Refiner
from streambss.stages.scheduler import MIN_VERIFY_SAMPLES

# With fewer samples than this for each output, any source may look Gaussian.
MIN_SAMPLES_PER_OUTPUT = 100
# A larger estimate of the interference means only that it is unknown.
MAX_KNOWN_INTERFERENCE = 0.5
# A channel is named if it was constant or clipped in this fraction of the rows, or if this many of
# its samples were imputed.
MIN_CLIPPED_FRACTION, MIN_IMPUTED_SAMPLES = 0.05, 128
NOISE_KINDS = "gaussian", "coloured"


def assess_outputs(
    refiner: Refiner, channel_names: Sequence[str] | None = None
) -> SeparationDiagnostics:
    """Return the diagnosis of each output, and the problems."""
    if refiner.stored_diagnostics:
        return refiner.stored_diagnostics
    outputs, n_sources = refiner.outputs, refiner.whitener.n_sources
    estimate, live_count = outputs.estimate, int(outputs.is_live.sum())
    interference, is_linked = (
        estimate.compute_interference(),
        estimate.compute_dependence() > MIN_LINKED_DEPENDENCE,
    )
    fractions, kinds = compute_purities(outputs.mixing), [KINDS[kind] for kind in estimate.kinds]
    is_weak, failure_errors = (
        fractions.max(axis=0, initial=0) < MAX_WEAK_FRACTION,
        _estimate_failure_errors(refiner, fractions),
    )
    is_mismatched = refiner.scheduler.mismatch_count >= MIN_VERIFY_SAMPLES
    diagnoses = [Diagnosis(False, "none", False, math.nan)] * len(refiner.unmixing)
    for k in np.flatnonzero(outputs.is_live).tolist():
        problem, error = None, interference[k] + failure_errors[k]
        if live_count == 1:
            problem, error = None if n_sources == 1 else diagnostics.SINGLE_SOURCE, math.nan
        elif outputs.active_counts.max() < MIN_SAMPLES_PER_OUTPUT * live_count:
            problem, error = diagnostics.TOO_FEW_SAMPLES, math.nan
        elif (
            is_weak[k]
            and kinds[k] in NOISE_KINDS
            and (kinds[k] == "gaussian" or error > MAX_SETTLED_INTERFERENCE)
        ):
            problem, error = diagnostics.NOISE_OUTPUTS, math.nan
        elif failure_errors[k] > MAX_SETTLED_INTERFERENCE:
            problem = diagnostics.FAILED_CHANNEL
        elif error > MAX_SETTLED_INTERFERENCE:
            problem = (
                diagnostics.GAUSSIAN_SOURCES
                if kinds[k] in NOISE_KINDS
                else diagnostics.MIXED_OUTPUTS
            )
            if is_linked[k].any() or estimate.delayed_fractions[k] > MIN_LINKED_DEPENDENCE:
                problem = diagnostics.DEPENDENT_OUTPUTS
        is_known = error < MAX_KNOWN_INTERFERENCE and not is_mismatched
        error_db = 10 * math.log10(max(error, 1e-30)) if is_known else math.nan
        linked = tuple(sorted(outputs.indices[is_linked[k] & outputs.is_live].tolist()))
        diagnoses[outputs.indices[k]] = Diagnosis(
            True, kinds[k], not (problem or is_mismatched), error_db, problem, linked
        )
    # A heart's sources are in quadrature too, but they are not modulated as sound is.
    is_delayed = (
        estimate.delayed_fractions.any()
        and kinds.count("peaked") + kinds.count("skewed") < len(kinds) / 2
    )
    reasons = [diagnostics.DELAYED_MIXING] * bool(is_delayed) + [
        diagnosis.problem for diagnosis in diagnoses
    ]
    is_starting = (
        0
        < refiner.collector.sample_count
        <= refiner.collector.window_length - refiner.collector.remaining_samples
    )
    has_extra_rank = refiner.whitener.rank > len(diagnoses)
    reasons += diagnostics.describe_missing_sources(
        live_count, n_sources, is_starting, has_extra_rank
    )
    reasons += [diagnostics.MODEL_MISMATCH] * is_mismatched
    if live_count:
        names = channel_names or [f"channel {index + 1}" for index in range(refiner.channel_count)]
        reasons += [
            f"the sensor of {names[index]} may have failed: {symptom}"
            for index, symptom in _find_failed_sensors(refiner, fractions, kinds).items()
        ]
    return SeparationDiagnostics(tuple(diagnoses), diagnostics.format_problems(reasons))


def _estimate_failure_errors(refiner: Refiner, fractions: Array) -> Array:
    """Return the error in each output from the channels that are stuck or missing now."""
    # A constant channel that has only one source shows that the source is silent.
    is_failed = refiner.collector.is_failed & (
        fractions.max(axis=1, initial=0) < 1 - MAX_SETTLED_INTERFERENCE
    )
    is_failed &= refiner.covariance.matrix.diagonal() > 0
    if not is_failed.any():
        return np.zeros(fractions.shape[1])
    predictor = refiner.covariance.get_predictor()
    residuals = predictor.compute_weights(is_failed)[1] * predictor.std[is_failed] ** 2
    return np.asarray(np.square(refiner.outputs.estimate.unmixing[:, is_failed]) @ residuals)


def _find_failed_sensors(
    refiner: Refiner, fractions: Array, kinds: Sequence[str]
) -> dict[int, str]:
    """Return the symptom of each failed channel, by its index."""
    collector, symptoms = refiner.collector, {}
    # Noise that fills one channel and reaches no other, while the others share their sources.
    is_isolated = (fractions > 0.9) & (
        fractions.sum(axis=0) - fractions < 0.01 * len(fractions) ** 0.5
    )
    if 3 * is_isolated.sum() < len(fractions):
        for index, k in np.argwhere(is_isolated).tolist():
            if kinds[k] in (*NOISE_KINDS, "bursty"):
                symptoms[index] = "it holds only noise that no other has"
    clipped_fractions = collector.screener.clipped_counts / max(collector.screener.signal_count, 1)
    for index in np.flatnonzero(
        collector.is_failed & (collector.detector.run_lengths > MIN_IMPUTED_SAMPLES)
    ).tolist():
        symptoms[index] = "it is constant now"
    for index in np.flatnonzero(clipped_fractions > MIN_CLIPPED_FRACTION).tolist():
        symptoms[index] = f"{clipped_fractions[index]:.0%} of it is flat or clipped"
    for index in np.flatnonzero(collector.imputed_energies > MIN_IMPUTED_SAMPLES).tolist():
        symptoms[index] = "where it was stuck or missing, the other channels have replaced it"
    return dict(sorted(symptoms.items()))
