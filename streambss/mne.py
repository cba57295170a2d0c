"""The separator as an `mne.preprocessing.ICA`. This module needs the `mne` extra."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypedDict, Unpack

import numpy as np

from streambss._util.units import get_si_unit
from streambss.artifacts.montage import compute_type_scales
from streambss.block import Array, Gaps
from streambss.errors import InputError, import_optional
from streambss.io.files import read
from streambss.io.formats.mne_reader import BRAIN_CHANNEL_TYPES, mask_bad_spans
from streambss.matrix.separator import Separator

if TYPE_CHECKING:
    import mne

    from streambss.pipeline.settings import Contrast
    from streambss.stages.stage import HalfLife
    from streambss.stages.whitener import SourceCount
else:
    mne = import_optional("mne", "mne")

#: Channel names, types or indices, as MNE's `pick` takes them.
type Picks = str | slice | Sequence[str] | Sequence[int] | Array | None


class SeparatorOptions(TypedDict, total=False):
    """The keyword arguments that `fit_ica` passes to `Separator`."""

    n_sources: SourceCount
    contrast: Contrast
    half_life: HalfLife
    highpass: float | None
    samplerate: float | None
    gaps: Gaps


def fit_ica(
    inst: mne.io.BaseRaw | mne.BaseEpochs,
    *,
    picks: Picks = None,
    reject_by_annotation: bool = True,
    **settings: Unpack[SeparatorOptions],
) -> mne.preprocessing.ICA:
    """Fit an ICA to a recording, which is read block by block and is not modified.

    As in MNE's own fit, each channel type is scaled to unit variance first.

    Parameters
    ----------
    inst : mne.io.Raw or mne.Epochs
    picks : str, slice or sequence, optional
        By default the channels that measure the brain. Bad channels are excluded unless they are
        named or indexed.
    reject_by_annotation : bool, default True
        Exclude the spans of a `Raw` that are annotated as bad.
    **settings
        Those of `Separator`, such as `n_sources`.

    Returns
    -------
    mne.preprocessing.ICA
        Fitted, with the strongest component first.
    """
    if not isinstance(inst, mne.io.BaseRaw | mne.BaseEpochs):
        raise InputError(f"inst is a {type(inst).__name__}; expected a Raw or Epochs")
    names = _pick_channel_names(inst.info, picks)
    columns = [inst.ch_names.index(name) for name in names]
    info = mne.pick_info(inst.info, columns)
    projector, is_raw = _compute_projector(info), isinstance(inst, mne.io.BaseRaw)

    def open_blocks() -> Iterator[Array]:
        if is_raw:
            for block in read(inst, pick=names):
                yield (mask_bad_spans(block) if reject_by_annotation else block).data @ projector
        else:
            for epoch in inst:
                yield epoch[columns].T @ projector

    defaults: SeparatorOptions = {"gaps": "keep", "samplerate": inst.info["sfreq"]}
    separator = Separator(**(defaults | settings))
    with mne.use_log_level("warning"):
        scales = _measure_type_scales(info.get_channel_types(), open_blocks)
        separator.fit_blocks(lambda: (samples / scales for samples in open_blocks()))
    ica = _convert_separator(separator, info, scales)
    ica.current_fit = "raw" if is_raw else "epochs"
    ica.reject_ = None if is_raw else copy.deepcopy(inst.reject)
    return ica


def to_ica(separator: Separator, info: mne.Info) -> mne.preprocessing.ICA:
    """Return the live outputs of a fitted separator as an `mne.preprocessing.ICA`.

    Parameters
    ----------
    separator : Separator
        Fitted to a recording that declares its units, or to samples in MNE's units, such as volts.
    info : mne.Info
        It has the separator's channels under their names. If the separator has no names, its
        channels are all those of `info`, or else the good ones that measure the brain.

    Returns
    -------
    mne.preprocessing.ICA
    """
    channel_count = len(separator.mean_)
    info = mne.pick_info(info, _find_columns(info, separator.channel_names, channel_count))
    factors = [get_si_unit(unit)[1] for unit in separator.channel_units or [""] * channel_count]
    return _convert_separator(separator, info, np.array(factors))


def _measure_type_scales(
    channel_types: Sequence[str], open_blocks: Callable[[], Iterable[Array]]
) -> Array:
    """Return the RMS of each channel's type, or ones if there is only one type."""
    if len(set(channel_types)) == 1:
        return np.ones(len(channel_types))
    variances = np.zeros(len(channel_types))
    for samples in open_blocks():
        if len(rows := samples[np.isfinite(samples).all(axis=1)]):
            variances += len(rows) * rows.var(axis=0)
    scales = compute_type_scales(channel_types, variances)
    return np.asarray(scales / scales.max())


def _convert_separator(
    separator: Separator, info: mne.Info, input_scales: Array
) -> mne.preprocessing.ICA:
    """Return the ICA of a separator that was fitted to the channels divided by `input_scales`."""
    mixing = separator.mixing_[:, separator.components_.any(axis=1)]
    if (count := mixing.shape[1]) < 2:
        raise InputError(f"the separator has {count} live outputs; MNE's ICA needs at least 2")
    # MNE divides each channel type by its RMS, and unmixes an orthonormal basis of the result.
    scales = compute_type_scales(info.get_channel_types(), np.diag(separator.covariance_))
    covariance, mixing = separator.covariance_ / np.outer(scales, scales), mixing / scales[:, None]
    subspaces = np.split(np.linalg.svd(mixing.T)[2], [count])
    basis = np.vstack(
        [np.linalg.eigh(rows @ covariance @ rows.T)[1].T[::-1] @ rows for rows in subspaces]
    )

    ica = _create_ica(info, count)
    ica.pre_whitener_, ica.pca_mean_ = (scales * input_scales)[:, None], separator.mean_ / scales
    ica.pca_components_ = basis
    ica.pca_explained_variance_ = np.sum(basis @ covariance * basis, axis=1).clip(0)
    ica.mixing_matrix_ = basis[:count] @ mixing
    ica.unmixing_matrix_ = np.linalg.inv(ica.mixing_matrix_)
    ica.n_samples_ = separator.n_samples_seen_ - separator.n_gaps_
    return ica


def _create_ica(info: mne.Info, component_count: int) -> mne.preprocessing.ICA:
    """Return an ICA with its private fields set, which only a fit does: here, one step on noise."""
    channel_count = info["nchan"]
    noise = np.random.default_rng(0).standard_normal((channel_count, 2 * channel_count + 100))
    ica = mne.preprocessing.ICA(component_count, method="infomax", max_iter=1, allow_ref_meg=True)
    with mne.use_log_level("error"):
        ica.fit(mne.io.RawArray(noise, info), picks=np.arange(channel_count))
    ica.method, ica.fit_params, ica.n_iter_ = "streambss", {}, 1
    ica.allow_ref_meg = "ref_meg" in info.get_channel_types()
    return ica


def _pick_channel_names(info: mne.Info, picks: Picks) -> list[str]:
    if picks is None:
        picks = sorted(BRAIN_CHANNEL_TYPES.intersection(info.get_channel_types()))
        if not picks:
            raise InputError("no channel is of a type that measures the brain; give picks")
    with mne.use_log_level("error"):
        picked = mne.EvokedArray(np.zeros((info["nchan"], 1)), info).pick(picks, exclude="bads")
    return [name for name in info["ch_names"] if name in picked.ch_names]


def _find_columns(info: mne.Info, names: Sequence[str] | None, channel_count: int) -> list[int]:
    """Return the index in `info` of each of a separator's channels."""
    all_names = info["ch_names"]
    if names is None and channel_count == len(all_names):
        return list(range(channel_count))
    names = _pick_channel_names(info, None) if names is None else names
    if missing := [name for name in names if name not in all_names]:
        raise InputError(f"the separator's channels {missing} are not in info")
    if len(names) != channel_count:
        raise InputError(
            f"the separator has {channel_count} channels with no names, but info has {len(names)} "
            f"good data channels and {len(all_names)} in all; select them with mne.pick_info"
        )
    return [all_names.index(name) for name in names]


def _compute_projector(info: mne.Info) -> Array:
    """Return the active projectors on these channels alone, as the ICA will apply them."""
    bare_info = mne.create_info(info["ch_names"], info["sfreq"], info.get_channel_types())
    active = [copy.deepcopy(projector) for projector in info["projs"] if projector["active"]]
    for projector in active:
        projector["active"] = False
    with mne.use_log_level("error"):
        identity = mne.EvokedArray(np.eye(info["nchan"]), bare_info)
        return np.asarray(identity.add_proj(active).apply_proj().data.T)
