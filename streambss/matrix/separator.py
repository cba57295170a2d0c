"""The three stages as one object."""

import math
import operator
import os
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from streambss import model
from streambss._util.call_guard import CallGuard, reject_concurrent_calls
from streambss._util.linalg import compute_mixing
from streambss._util.units import compute_conversion_factors
from streambss.block import Array, Block, Gaps, check_shape
from streambss.contrasts.choices import ContrastName
from streambss.dataframes import (
    check_signal_columns,
    convert_dataframe,
    get_column_names,
    is_dataframe,
    select_columns,
)
from streambss.diagnostics import Diagnosis, SeparationDiagnostics, warn_problems
from streambss.errors import InputError, NotFittedError
from streambss.matrix import batch_fit, partitions, serialization
from streambss.matrix.assessment import assess_outputs
from streambss.matrix.partitions import Partition, PartitionMapper
from streambss.matrix.state import get_state, restore_state
from streambss.stages.covariance import Covariance
from streambss.stages.imputation import ChannelPredictor
from streambss.stages.refiner import Refiner
from streambss.stages.stage import HalfLife
from streambss.stages.transform import LinearTransform
from streambss.stages.validation import SourceCount, check_gaps, validate_samples
from streambss.stages.whitener import Whitener


class RowStore(Protocol):
    """A 2-D array that need not be in memory, such as a memmap or an h5py, zarr or Dask array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


def _as_row_store(samples: ArrayLike | RowStore) -> Any:
    return samples if hasattr(samples, "shape") else np.asarray(samples)


def _read_rows(samples: RowStore, length: int, number: int) -> Block:
    start = number * length
    return Block(np.asanyarray(samples[start : start + length]), start)


def _call_on_partition[Result](
    read: Callable[[int], ArrayLike], function: Callable[[Partition], Result], number: int
) -> Result:
    return function(Partition(number, read(number)))


def _transform_rows(
    transform: LinearTransform,
    gaps: Gaps,
    predictor: ChannelPredictor | None,
    rows: ArrayLike,
    start: int = 0,
) -> Array:
    samples, is_gap = validate_samples(rows, len(transform.mean), gaps, start)
    if is_gap is None:
        return transform.compute_outputs(samples)
    if predictor:
        samples = predictor.impute_samples(samples, ~np.isfinite(samples))
    return transform.compute_outputs(samples, has_gaps=True)


class Separator:
    """Separates channels that are a matrix times their sources.

    Parameters
    ----------
    n_sources : int, "auto" or None
        Keep the strongest m sources, or those above the gap in the eigenvalues, or every direction
        that carries signal.
    contrast : {"auto", "linf", "infomax"}
        "auto" adapts to each source. "linf" minimizes the sum of max-abs values over rotations.
        "infomax" is extended infomax.
    half_life : float or "auto"
        The number of samples after which a sample has half its weight. "auto" forgets only when
        the mixing changes.
    gaps : {"raise", "keep", "impute"}
        A row with NaN or infinity raises an error, or gives a row of NaN, or has those values
        predicted from its other channels.
    highpass, samplerate : float, optional
        Learn from a copy that is filtered at `highpass` Hz. The matrix applies to unfiltered input.

    Examples
    --------
    >>> sources = np.random.default_rng(0).uniform(-1, 1, (20_000, 2))
    >>> Separator().fit_transform(sources @ [[1.0, 0.5], [0.7, -1.0]]).shape
    (20000, 2)
    """

    def __init__(
        self,
        n_sources: SourceCount = None,
        contrast: ContrastName = "auto",
        half_life: HalfLife = "auto",
        *,
        gaps: Gaps = "raise",
        highpass: float | None = None,
        samplerate: float | None = None,
    ) -> None:
        check_gaps(gaps)
        if highpass is not None and not (
            isinstance(highpass, Real) and samplerate and 0 < float(highpass) < samplerate / 2
        ):
            raise InputError(
                f"highpass must lie between 0 and half the sample rate, but it is {highpass!r} Hz "
                f"and the rate is {samplerate or 'not known'}"
            )
        self.n_sources, self.contrast, self.half_life = n_sources, contrast, half_life
        self.gaps, self.highpass, self.samplerate = gaps, highpass, samplerate
        self.channel_names: tuple[str, ...] | None = None
        self.channel_units: tuple[str, ...] | None = None
        self.refiner, self._call_guard = self.create_refiner(), CallGuard()

    def __getstate__(self) -> dict[str, Any]:
        refiner = self.refiner
        state = get_state(refiner) if refiner.channel_count else None
        return vars(self) | {
            "refiner": (state, refiner.stored_diagnostics if state else None),
            "_call_guard": None,
        }

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        # `restore_state` copies the arrays, which may be mapped read-only.
        vars(self).update(attributes)
        state, stored_diagnostics = attributes["refiner"]
        self.refiner, self._call_guard = self.create_refiner(), CallGuard()
        if state:
            restore_state(self.refiner, state).stored_diagnostics = stored_diagnostics

    def create_refiner(self) -> Refiner:
        """Return a chain of stages with this separator's settings, which has learned nothing."""
        cutoff = self.highpass / self.samplerate if self.highpass and self.samplerate else None
        return Refiner(
            self.contrast, Whitener(self.n_sources, Covariance(self.half_life, highpass=cutoff))
        )

    def check_channel_names(self, channel_names: tuple[str, ...] | None) -> None:
        """Record the names of the input's channels. Raise if known names are in another order."""
        known, given = self.channel_names or (), channel_names or ()
        for name, expected in zip(given, known, strict=False):
            if name != expected and name in known:
                raise InputError(
                    f"the model has {expected!r} where this input has {name!r}; "
                    f"pick the channels in the model's order: {', '.join(known)}"
                )
        self.channel_names = self.channel_names or channel_names

    def compute_unit_factors(self, channel_units: tuple[str, ...]) -> Array:
        """Return the factors from the model's units to `channel_units`, with 1 where unknown."""
        return np.array(compute_conversion_factors(self.channel_units or (), channel_units))

    def convert_units(self, channel_units: tuple[str, ...]) -> None:
        """Express the model in `channel_units`. Without samples seen, only record them."""
        if not self.refiner.collector.sample_count:
            self.channel_units = channel_units if any(channel_units) else None
        elif ((factors := self.compute_unit_factors(channel_units)) != 1).any():
            self.refiner = serialization.scale_model(
                self.create_refiner, self.refiner, self._assess_outputs(), factors
            )
            self.channel_units = channel_units

    def _convert_input(self, samples: Any, *, records_names: bool = False) -> Any:
        """Return a DataFrame as an array in the model's channel order, and other input as it is."""
        if not is_dataframe(samples):
            return samples
        if records_names and not self.refiner.channel_count:
            check_signal_columns(samples)
            self.channel_names = self.channel_names or get_column_names(samples)
        return convert_dataframe(select_columns(samples, self.channel_names))

    @reject_concurrent_calls
    def process(self, samples: ArrayLike) -> Array:
        """Separate the next block of a stream, and learn from it.

        Parameters
        ----------
        samples : array-like of shape (samples, channels)

        Returns
        -------
        ndarray of shape (samples, outputs)
        """
        return self.refiner.process(self._convert_input(samples, records_names=True), self.gaps)

    def partial_fit(self, samples: ArrayLike) -> Self:
        """Learn from the next block of a stream, of shape (samples, channels)."""
        self.learn_block(samples)
        return self

    @reject_concurrent_calls
    def learn_block(self, samples: ArrayLike) -> Array:
        """Do `partial_fit`, and return `samples` with any failed channels imputed."""
        return self.refiner.learn_block(self._convert_input(samples, records_names=True), self.gaps)

    def fit(self, samples: ArrayLike | RowStore) -> Self:
        """Discard what was learned, and find one matrix for a whole recording.

        The strongest source comes first, and directions without signal get no output.

        Parameters
        ----------
        samples : array-like of shape (samples, channels)
            It is read one partition at a time. A Dask array is read on its own workers.
        """
        if is_dataframe(samples):
            check_signal_columns(samples)
            self.channel_names = get_column_names(samples)
        self.channel_units = None
        store = _as_row_store(self._convert_input(samples))
        check_shape(store.shape)
        batch_fit.check_length(*store.shape)
        if hasattr(store, "dask"):
            return self._fit_partitions(*partitions.create_dask_mapper(store))
        length = partitions.get_partition_length(store.shape[1])
        return self.fit_parts(partial(_read_rows, store, length), -(-store.shape[0] // length))

    def fit_parts(
        self,
        read: Callable[[int], ArrayLike],
        n_parts: int,
        mapper: Callable[[Callable[[int], Any], range], Iterable[Any]] = map,
    ) -> Self:
        """Do `fit` on a recording whose partitions can be read in other processes.

        Parameters
        ----------
        read : callable
            ``read(k)`` returns partition k, of shape (samples, channels), once in each pass.
        n_parts : int
        mapper : callable
            Like `map`. It must keep the order.
        """
        return self._fit_partitions(
            lambda function: mapper(partial(_call_on_partition, read, function), range(n_parts)),
            n_parts,
        )

    def fit_blocks(self, open_blocks: Callable[[], Iterable[ArrayLike]]) -> Self:
        """Do `fit` on a stream of (samples, channels) that `open_blocks` returns for each pass."""
        return self._fit_partitions(partitions.create_stream_mapper(open_blocks), 1)

    @reject_concurrent_calls
    def _fit_partitions(self, map_partitions: PartitionMapper, partition_count: int) -> Self:
        refiner = self.create_refiner()
        batch_fit.fit_refiner(refiner, map_partitions, self.gaps, partition_count)
        self.refiner = refiner
        warn_problems(self.problems_)
        return self

    def transform(self, samples: ArrayLike | RowStore, *, out: RowStore | None = None) -> Any:
        """Apply the current matrix, without learning.

        Parameters
        ----------
        samples : array-like of shape (samples, channels)
            It is read one partition at a time.
        out : array-like of shape (samples, outputs), optional
            Anything that accepts assignment to slices of rows.

        Returns
        -------
        array of shape (samples, outputs)
            `out`, or a Dask array for a Dask array, or else a new ndarray.
        """
        refiner, store = self._get_fitted_refiner(), _as_row_store(self._convert_input(samples))
        check_shape(store.shape, refiner.channel_count)
        predictor = refiner.covariance.get_predictor() if self.gaps == "impute" else None
        transform_rows = partial(_transform_rows, refiner.transform, self.gaps, predictor)
        shape = store.shape[0], len(refiner.unmixing)
        if hasattr(store, "dask"):
            rows, meta = (
                store.rechunk({1: -1}),
                transform_rows(np.empty((0, store.shape[1]), store.dtype)),
            )
            return rows.map_blocks(transform_rows, chunks=(rows.chunks[0], shape[1:]), meta=meta)
        if out is None and type(store) is np.ndarray and store.dtype.kind == "f":
            return transform_rows(store)
        if out is not None and tuple(out.shape) != shape:
            raise InputError(f"out must have shape {shape}, but has {tuple(out.shape)}")
        length, result = (
            partitions.get_partition_length(refiner.channel_count),
            _as_row_store(out) if out is not None else None,
        )
        for number in range(max(-(-shape[0] // length), 1)):
            block = _read_rows(store, length, number)
            sources = transform_rows(block.data, block.start)
            result = np.empty(shape, sources.dtype) if result is None else result
            result[block.start : block.start + length] = sources
        return result

    def fit_transform(self, samples: ArrayLike | RowStore) -> Any:
        """Do `fit`, and return the `transform` of the same (samples, channels)."""
        return self.fit(samples).transform(samples)

    def inverse_transform(self, sources: ArrayLike) -> Array:
        """Return the (samples, channels) that `sources`, of shape (samples, outputs), mix to."""
        array, _ = validate_samples(sources, len(self._get_fitted_refiner().unmixing), self.gaps, 0)
        return np.asarray(array @ self.mixing_.T + self.mean_, array.dtype)

    def clean(
        self,
        samples: ArrayLike,
        drop: Iterable[int] | None = None,
        keep: Iterable[int] | None = None,
    ) -> Array:
        """Subtract some sources from the channels, without learning.

        What lies outside the separated sources is kept, so dropping nothing returns the input.

        Parameters
        ----------
        samples : array-like of shape (samples, channels)
        drop, keep : iterable of int
            The indices of the sources to subtract, or of the others. Give exactly one.

        Returns
        -------
        ndarray of shape (samples, channels)
        """
        refiner = self._get_fitted_refiner()
        if (indices := keep if drop is None else drop) is None or (
            drop is not None and keep is not None
        ):
            raise InputError("give either drop or keep")
        is_listed = np.zeros(width := len(refiner.unmixing), bool)
        for index in map(operator.index, indices):
            if not 0 <= index < width:
                raise InputError(f"there is no source {index}; they count from 0 to {width - 1}")
            is_listed[index] = True
        is_dropped = is_listed if keep is None else ~is_listed
        array, _ = validate_samples(
            self._convert_input(samples), refiner.channel_count, self.gaps, 0
        )
        return np.asarray(
            array - self.transform(array)[:, is_dropped] @ self.mixing_[:, is_dropped].T,
            array.dtype,
        )

    def ranking(self, samples: ArrayLike) -> tuple[Array, Array]:
        """Return the two scores of the weak-sources paper for each output, smallest first.

        Parameters
        ----------
        samples : array-like of shape (samples, channels)

        Returns
        -------
        tuple of 2 ndarrays of shape (outputs,)
            With cumulants k3 and k4: ``k3^2/12 + k4^2/48 - ln(strength)`` (eq. 14, with the factor
            that eq. 13 gives it), and ``k3^2 / inverse_strength^2`` (eq. 26).
        """
        is_live = self.components_.any(axis=1)
        sources = self.transform(samples)[:, is_live].astype(float)
        sources = (sources - np.nanmean(sources, axis=0)) / np.nanstd(sources, axis=0)
        third, fourth = np.nanmean(sources**3, axis=0), np.nanmean(sources**4, axis=0) - 3
        scores = np.full((2, len(is_live)), math.inf)
        scores[0, is_live] = third**2 / 12 + fourth**2 / 48 - np.log(self.strengths_[is_live])
        scores[1, is_live] = (third / self.inverse_strengths_[is_live]) ** 2
        return scores[0], scores[1]

    def _get_fitted_refiner(self) -> Refiner:
        if not self.refiner.channel_count:
            raise NotFittedError("no samples have been seen; call fit, partial_fit or process")
        return self.refiner

    @property
    def components_(self) -> Array:
        """The unmixing matrix, of shape (outputs, channels). It applies after `mean_`."""
        return self._get_fitted_refiner().unmixing.copy()

    @property
    def mixing_(self) -> Array:
        """Each source's weight in each channel, of shape (channels, outputs)."""
        refiner = self._get_fitted_refiner()
        return np.asarray(
            compute_mixing(refiner.unmixing, refiner.covariance.matrix)
            * refiner.unmixing.any(axis=1)
        )

    @property
    def mean_(self) -> Array:
        """The mean that is subtracted from the channels, of shape (channels,)."""
        return self._get_fitted_refiner().mean.copy()

    @property
    def n_sources_(self) -> int:
        """The number of outputs that carry signal."""
        return int(self._get_fitted_refiner().outputs.is_live.sum())

    @property
    def covariance_(self) -> Array:
        """The covariance of the channels, or with `highpass`, of their filtered copy."""
        return self._get_fitted_refiner().covariance.matrix.copy()

    @property
    def eigenvalues_(self) -> Array:
        """The eigenvalues of `covariance_`, largest first."""
        return np.linalg.eigvalsh(self.covariance_)[::-1].clip(0)

    @property
    def strengths_(self) -> Array:
        """The norm of each source's column of `mixing_`: eq. 5 of the weak-sources paper."""
        return np.asarray(np.linalg.norm(self.mixing_, axis=0))

    @property
    def inverse_strengths_(self) -> Array:
        """Each source's strength against sensor noise: eq. 6 of the weak-sources paper."""
        norms = np.linalg.norm(self.components_, axis=1)
        return np.asarray(1 / np.where(norms > 0, norms, np.inf))

    def _assess_outputs(self) -> SeparationDiagnostics:
        return assess_outputs(self._get_fitted_refiner(), self.channel_names)

    @property
    def diagnostics_(self) -> tuple[Diagnosis, ...]:
        """The diagnosis of each output."""
        return self._assess_outputs().outputs

    @property
    def problems_(self) -> list[str]:
        """Sentences on why outputs are not separated. Empty if all are."""
        return list(self._assess_outputs().problems)

    @property
    def n_samples_seen_(self) -> int:
        """The number of rows that have been given."""
        return self._get_fitted_refiner().collector.sample_count

    @property
    def n_gaps_(self) -> int:
        """The number of rows that held NaN or infinity."""
        return self._get_fitted_refiner().collector.gap_count

    @property
    def n_changes_(self) -> int:
        """How often the mixing was replaced, so that outputs may have changed their order."""
        return self._get_fitted_refiner().change_count

    @reject_concurrent_calls
    def save(self, path: str | os.PathLike[str], *, include_state: bool = False) -> None:
        """Write a model that `load` can apply, or continue to learn from.

        Parameters
        ----------
        path : str or path-like
        include_state : bool
            Also store the learning state, so that this release continues bit for bit as an unbroken
            stream would. The state contains raw samples; the default model contains none.
        """
        metadata, arrays = serialization.encode_model(
            self._get_fitted_refiner(), self._assess_outputs(), include_state
        )
        metadata["channel_names"] = self.channel_names
        metadata["channel_units"] = self.channel_units
        metadata["settings"] = {
            "n_sources": self.n_sources,
            "contrast": self.contrast,
            "half_life": self.half_life,
            "gaps": self.gaps,
            "highpass": self.highpass,
            "samplerate": self.samplerate,
        }
        model.write_model(path, "matrix", metadata, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model that this or an earlier release has saved. Nothing in it is executed."""
        with model.read_model(path, "matrix") as (metadata, arrays):
            check_shape(arrays["unmixing"].shape)
            separator, names = cls(**metadata["settings"]), metadata["channel_names"]
            separator.check_channel_names(names and tuple(map(str, names)))
            separator.channel_units = tuple(map(str, metadata.get("channel_units") or ())) or None
            separator.refiner = serialization.decode_model(
                separator.create_refiner, metadata, arrays
            )
        return separator
