"""Upgrades of model files from every earlier format version to the current one."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from streambss import diagnostics
from streambss.block import Array

FORMAT_VERSION = 3
type ModelContents = tuple[dict[str, Any], Mapping[str, Array]]

# Version 1 stored each source's kind as an index into this tuple.
_VERSION_1_KINDS = ("none", "gaussian", "bounded", "flat", "peaked", "skewed", "bursty")


def migrate_model(metadata: dict[str, Any], arrays: Mapping[str, Array]) -> ModelContents:
    """Return (metadata, arrays) in the current format. Raise `ValueError` for a later format."""
    version = metadata["version"]
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"format version {version} needs a newer streambss")
    for migrate in _MIGRATIONS[version - 1 :]:
        metadata, arrays = migrate(metadata, arrays)
    return metadata, arrays


def _migrate_version_1(metadata: dict[str, Any], arrays: Mapping[str, Array]) -> ModelContents:
    """Version 1 stored the attributes of a refiner, and no diagnostics."""
    settings, prefix = metadata["settings"], "before.covariance."
    channel_names = settings.pop("channel_names")
    del settings["channels"]
    sample_count = int(arrays[prefix + "intake.seen"])
    is_mismatched = bool(arrays["motion.misfits"] >= 4)
    outputs = _diagnose_version_1_outputs(arrays, settings["n_sources"], is_mismatched)
    problems = [output.get("problem") for output in outputs]
    problems += diagnostics.describe_missing_sources(
        len(arrays["slots"]),
        settings["n_sources"],
        0 < sample_count == arrays[prefix + "intake.filled"],
        bool(arrays["before.rank"] > len(outputs)),
    )
    problems += [diagnostics.MODEL_MISMATCH] * is_mismatched
    return {
        "kind": "matrix",
        "settings": settings,
        "channel_names": channel_names,
        "samples_seen": sample_count,
        "gaps": int(arrays[prefix + "intake.gaps"]),
        "changes": int(arrays["changes"]),
        "effective_samples": float(arrays[prefix + "weight"]),
        "outputs": outputs,
        "problems": diagnostics.format_problems(problems),
    }, {
        "unmixing": arrays["unmixing"],
        "mean": arrays["mean"],
        "covariance": arrays[prefix + "matrix"],
        "noise": np.zeros_like(arrays["mean"]),
    }


def _diagnose_version_1_outputs(
    arrays: Mapping[str, Array], n_sources: object, is_mismatched: bool
) -> list[dict[str, Any]]:
    """Return the diagnostics that release 0.1.0 computed, with that release's thresholds."""
    live_indices, effective_samples = arrays["slots"].tolist(), arrays["estimate.memory"]
    live_count, errors = len(live_indices), arrays["estimate.variance"].sum(axis=1)
    is_undersampled = effective_samples < 200 * arrays["estimate.scores.stride"]
    is_undersampled &= arrays["estimate.scores.sharpness"] < 30
    outputs: list[dict[str, Any]] = [
        {"live": False, "kind": "none", "settled": False} for _ in arrays["unmixing"]
    ]
    for row, output_index in enumerate(live_indices):
        kind, error, problem = (
            _VERSION_1_KINDS[arrays["estimate.scores.kinds"][row]],
            errors[row],
            None,
        )
        if live_count == 1:
            problem = None if n_sources == 1 else diagnostics.SINGLE_SOURCE
        elif effective_samples < 100 * live_count or (is_undersampled[row] and error <= 0.03):
            problem = diagnostics.TOO_FEW_SAMPLES
        elif error > 0.03:
            problem = (
                diagnostics.GAUSSIAN_SOURCES if kind == "gaussian" else diagnostics.MIXED_OUTPUTS
            )
        interference_db = 10 * np.log10(error.clip(1e-30, live_count))
        outputs[output_index] = {
            "live": True,
            "kind": kind,
            "settled": not (problem or is_mismatched),
            "interference": interference_db if live_count > 1 else None,
            "problem": problem,
            "dependent": bool(arrays["estimate.boxed"]),
        }
    return outputs


def _migrate_version_2(metadata: dict[str, Any], arrays: Mapping[str, Array]) -> ModelContents:
    """Drop the optional learning state, which only the release that wrote it can continue."""
    metadata = {key: value for key, value in metadata.items() if key != "state_version"}
    # Release 0.2.0 chose its representations anew as it learned, so start with the general one.
    if metadata["kind"] == "matrix":
        metadata |= {
            "detrending": "none",
            "time_frequency": metadata["settings"]["contrast"] == "auto",
        }
    return metadata, {key: arrays[key] for key in arrays if not key.startswith("state/")}


_MIGRATIONS: tuple[Callable[[dict[str, Any], Mapping[str, Array]], ModelContents], ...] = (
    _migrate_version_1,
    _migrate_version_2,
)
