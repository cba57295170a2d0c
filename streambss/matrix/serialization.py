"""Conversion between a refiner and the contents of a model file.

The model itself holds no samples, and suffices to apply the matrix and to continue learning. The
optional state makes that continuation exact, but only in the release that wrote it.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import numpy as np

from streambss._util.linalg import compute_mixing
from streambss.block import Array
from streambss.contrasts import newton
from streambss.contrasts.estimate import Estimate
from streambss.contrasts.representations import Detrending
from streambss.diagnostics import KINDS, Diagnosis, SeparationDiagnostics
from streambss.errors import InputError
from streambss.matrix.state import get_state, restore_state
from streambss.processor import extract_state, prefix_state
from streambss.stages.outputs import Outputs
from streambss.stages.refiner import Refiner


def encode_model(
    refiner: Refiner, findings: SeparationDiagnostics, include_state: bool
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the metadata and the arrays to store."""
    estimate, indices = refiner.outputs.estimate, refiner.outputs.indices
    outputs = [
        {
            "live": output.live,
            "kind": output.kind,
            "settled": output.settled,
            "interference": None if math.isnan(output.interference) else output.interference,
            "problem": output.problem,
            "linked": output.linked,
            "dependent": index in indices[estimate.is_dependent],
        }
        for index, output in enumerate(findings.outputs)
    ]
    metadata = {
        "samples_seen": refiner.collector.sample_count,
        "gaps": refiner.collector.gap_count,
        "changes": refiner.change_count,
        "effective_samples": refiner.covariance.weight,
        "detrending": Detrending(estimate.detrending).name.lower(),
        "time_frequency": estimate.uses_bins,
        "outputs": outputs,
        "problems": findings.problems,
    }
    arrays = {
        "unmixing": refiner.unmixing,
        "mean": refiner.mean,
        "covariance": refiner.covariance.matrix,
        "noise": refiner.whitener.noise,
    }
    if include_state:
        metadata["state_version"] = version("streambss")
        arrays |= prefix_state("state", get_state(refiner))
    return metadata, arrays


def decode_model(
    create_refiner: Callable[[], Refiner], metadata: Mapping[str, Any], arrays: Mapping[str, Array]
) -> Refiner:
    """Return the refiner that `encode_model` has stored. `create_refiner` applies its settings."""
    unmixing = arrays["unmixing"].astype(float)
    width, channel_count = unmixing.shape
    if not 0 < width == len(metadata["outputs"]) <= channel_count:
        raise InputError(
            f"unmixing has shape {unmixing.shape}; expected one row for each output, "
            "and no fewer columns"
        )
    shapes = {
        "unmixing": unmixing.shape,
        "mean": (channel_count,),
        "covariance": (channel_count, channel_count),
        "noise": (channel_count,),
    }
    for name, shape in shapes.items():
        if arrays[name].shape != shape:
            raise InputError(f"{name} has shape {arrays[name].shape}; expected {shape}")
        if not np.isfinite(arrays[name]).all():
            raise InputError(f"{name} is not finite")
    findings = SeparationDiagnostics(
        tuple(map(_decode_diagnosis, metadata["outputs"])), list(map(str, metadata["problems"]))
    )
    indices = np.flatnonzero([output.live for output in findings.outputs])
    # In the units of the channels' own variances, so that those do not affect the rank.
    rows = unmixing[indices] * np.sqrt(np.abs(arrays["covariance"].diagonal()))
    if len(rows) and (rank := np.linalg.matrix_rank(rows)) < len(rows):
        raise InputError(f"unmixing is singular: its {len(rows)} live rows have rank {rank}")
    refiner = None
    if metadata.get("state_version") == version("streambss"):
        with suppress(InputError, KeyError):
            refiner = restore_state(create_refiner(), extract_state("state", arrays))
    if refiner is None or not np.array_equal(refiner.unmixing, unmixing):
        refiner = create_refiner()
        _restore_moments(refiner, metadata, arrays)
        estimate = _create_estimate(unmixing, indices, findings, metadata)
        mixing = compute_mixing(estimate.unmixing, refiner.covariance.matrix)
        refiner.set_fitted_outputs(Outputs.create_unit(estimate, mixing, indices), width)
    refiner.stored_diagnostics = findings
    return refiner


def scale_model(
    create_refiner: Callable[[], Refiner],
    refiner: Refiner,
    findings: SeparationDiagnostics,
    factors: Array,
) -> Refiner:
    """Return a refiner that gives the same outputs for channels multiplied by `factors`."""
    metadata, arrays = encode_model(refiner, findings, include_state=False)
    scaled = {
        "unmixing": arrays["unmixing"] / factors,
        "mean": arrays["mean"] * factors,
        "covariance": arrays["covariance"] * np.outer(factors, factors),
        "noise": arrays["noise"] * factors**2,
    }
    return decode_model(create_refiner, metadata, scaled)


def _restore_moments(
    refiner: Refiner, metadata: Mapping[str, Any], arrays: Mapping[str, Array]
) -> None:
    mean, matrix, noise = (arrays[name].astype(float) for name in ("mean", "covariance", "noise"))
    refiner.allocate_state(len(mean), len(arrays["unmixing"]))
    covariance, weight = refiner.covariance, float(metadata["effective_samples"])
    if weight:
        covariance.add_moments(weight, mean * (not covariance.highpass), matrix, mean)
    covariance.learned_count, refiner.change_count = int(weight), int(metadata["changes"])
    refiner.collector.sample_count, refiner.collector.gap_count = (
        int(metadata["samples_seen"]),
        int(metadata["gaps"]),
    )
    refiner.whitener.noise = noise


def _create_estimate(
    unmixing: Array, indices: Array, findings: SeparationDiagnostics, metadata: Mapping[str, Any]
) -> Estimate:
    """Return an estimate with the curvature that the stored interference implies."""
    estimate = Estimate.create_unknown(unmixing[indices], metadata["effective_samples"])
    outputs, count = [findings.outputs[index] for index in indices], len(indices)
    errors = 10 ** (np.nan_to_num([output.interference for output in outputs]).clip(-300, 0) / 10)
    estimate.variance *= errors[:, None] / max(count - 1, 1)
    estimate.derivatives[newton.HESSIAN] = (1 - np.eye(count)) / (estimate.variance + np.eye(count))
    estimate.kinds = np.array([KINDS.index(output.kind) for output in outputs], int)
    estimate.is_dependent[:] = [
        metadata["outputs"][index].get("dependent", False) for index in indices
    ]
    estimate.bounds_sample_count = estimate.sample_count  # Wait until the trackers have refilled.
    estimate.is_tracked[:] = estimate.is_dependent[:, None]
    estimate.detrending, estimate.uses_bins = (
        Detrending[metadata["detrending"].upper()],
        bool(metadata["time_frequency"]),
    )
    return estimate


def _decode_diagnosis(stored: Mapping[str, Any]) -> Diagnosis:
    kind, interference, problem = stored["kind"], stored.get("interference"), stored.get("problem")
    if kind not in KINDS:
        raise InputError(f"an output has kind {kind!r}; expected one of {', '.join(KINDS)}")
    return Diagnosis(
        bool(stored["live"]),
        kind,
        bool(stored["settled"]),
        math.nan if interference is None else float(interference),
        problem and str(problem),
        tuple(map(int, stored.get("linked", ()))),
    )
