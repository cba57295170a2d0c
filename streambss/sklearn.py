"""`Separator` as a scikit-learn transformer."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from streambss.block import Array
from streambss.contrasts.choices import ContrastName
from streambss.errors import import_optional
from streambss.matrix.separator import Separator
from streambss.stages.stage import HalfLife
from streambss.stages.validation import SourceCount

if TYPE_CHECKING or import_optional("sklearn", "sklearn"):
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils import Tags
    from sklearn.utils.validation import (
        check_array,
        check_is_fitted,
        check_random_state,
        validate_data,
    )

_FLOAT_DTYPES = [np.float64, np.float32]


def _forward_attribute(name: str) -> property:
    def get_attribute(self: StreamingICA) -> object:
        check_is_fitted(self)
        return getattr(self.separator_, name)

    return property(get_attribute, doc=f"`Separator.{name}`.")


class StreamingICA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Independent component analysis that can also learn batch by batch.

    Parameters
    ----------
    n_components : int, "auto" or None
        Keep this many of the strongest components, or those above the gap in the eigenvalues, or
        every direction that carries signal.
    contrast, half_life, highpass, samplerate
        As for `streambss.Separator`.
    random_state : int, RandomState instance or None
        Accepted as in `FastICA`. The algorithm is deterministic, so every value gives one result.

    Attributes
    ----------
    components_ : ndarray of shape (n_outputs, n_features)
        The unmixing matrix, which applies after `mean_` is subtracted.
    mixing_ : ndarray of shape (n_features, n_outputs)
    mean_ : ndarray of shape (n_features,)
    n_components_ : int
        The number of outputs that carry signal. `fit` keeps only those. `partial_fit` keeps the
        width fixed, and returns zeros for the others.
    n_samples_seen_, strengths_, diagnostics_
        As for `streambss.Separator`.
    separator_ : streambss.Separator
    """

    components_ = _forward_attribute("components_")
    mixing_ = _forward_attribute("mixing_")
    mean_ = _forward_attribute("mean_")
    n_components_ = _forward_attribute("n_sources_")
    n_samples_seen_ = _forward_attribute("n_samples_seen_")
    strengths_ = _forward_attribute("strengths_")
    diagnostics_ = _forward_attribute("diagnostics_")

    def __init__(
        self,
        n_components: SourceCount = None,
        *,
        contrast: ContrastName = "auto",
        half_life: HalfLife = "auto",
        highpass: float | None = None,
        samplerate: float | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_components = n_components
        self.contrast = contrast
        self.half_life = half_life
        self.highpass = highpass
        self.samplerate = samplerate
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Discard what was learned, and find one matrix for X, of shape (n_samples, n_features)."""
        return self._learn_from_start(Separator.fit, X, min_samples=2)

    def partial_fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn from the next rows of a stream, of shape (n_samples, n_features), however few."""
        if not self.__sklearn_is_fitted__():
            return self._learn_from_start(Separator.partial_fit, X, min_samples=1)
        self.separator_.partial_fit(self._validate_features(X))
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Return the sources in X, of shape (n_samples, n_outputs)."""
        check_is_fitted(self)
        return self.separator_.transform(self._validate_features(X))

    def inverse_transform(self, X: ArrayLike) -> Array:
        """Return the features that the sources X, of shape (n_samples, n_outputs), mix to."""
        check_is_fitted(self)
        return self.separator_.inverse_transform(check_array(X, dtype=_FLOAT_DTYPES))

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "separator_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _learn_from_start(
        self, learn: Callable[[Separator, Array], object], X: ArrayLike, min_samples: int
    ) -> Self:
        """Learn with a new separator. Nothing changes if X is invalid."""
        check_random_state(self.random_state)
        separator = Separator(
            self.n_components,
            self.contrast,
            self.half_life,
            highpass=self.highpass,
            samplerate=self.samplerate,
        )
        samples = check_array(
            X,
            dtype=_FLOAT_DTYPES,
            ensure_min_samples=min_samples,
            ensure_min_features=2,
            estimator=self,
            input_name="X",
        )
        learn(separator, samples)
        validate_data(self, X, skip_check_array=True)
        self.separator_ = separator
        return self

    def _validate_features(self, X: ArrayLike) -> Array:
        return validate_data(self, X, dtype=_FLOAT_DTYPES, reset=False)
