"""The contrasts, each composed of a score function, a batch solver and a tracking step."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from streambss.block import Array
from streambss.contrasts.bounded import solve_bounded, update_bounded
from streambss.contrasts.estimate import Estimate, Measurement, Steps
from streambss.contrasts.likelihood import solve_likelihood
from streambss.contrasts.linf import solve_linf, update_linf
from streambss.contrasts.scores import ScoreFitter, fit_adaptive_scores, fit_infomax_scores
from streambss.contrasts.tracking import update_likelihood

ContrastName = Literal["auto", "linf", "infomax"]


class Contrast(NamedTuple):
    """A separation criterion.

    Attributes
    ----------
    fit_scores : callable
        The scores under which a window is measured.
    solve : callable
        ``solve(samples, mean, basis)`` separates (channels, samples), from which `mean` has been
        subtracted, within the span of the rows of `basis`.
    update : callable
        ``update(estimate, measurement, centre, metric)`` learns from a window, in place. `centre`
        is the stream's mean, and a rotation is orthonormal under the matrix `metric`.
    is_orthogonal : bool
        The criterion can only rotate the rows of `basis`. Otherwise `basis` must whiten.
    """

    fit_scores: ScoreFitter
    solve: Callable[[Array, Array, Array], Steps[Estimate]]
    update: Callable[[Estimate, Measurement, Array, Array], None]
    is_orthogonal: bool = False


def solve_infomax(samples: Array, mean: Array, basis: Array) -> Steps[Estimate]:
    """Solve the likelihood with the scores of extended infomax, ignoring the samples' order."""
    estimate = yield from solve_likelihood(samples, basis, fit_infomax_scores, uses_time=False)
    estimate.is_tracked[:] = False
    return estimate


CONTRASTS: dict[str, Contrast] = {
    "auto": Contrast(fit_adaptive_scores, solve_bounded, update_bounded),
    "linf": Contrast(fit_adaptive_scores, solve_linf, update_linf, is_orthogonal=True),
    "infomax": Contrast(fit_infomax_scores, solve_infomax, update_likelihood),
}
