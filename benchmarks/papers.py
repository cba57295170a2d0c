"""The two papers' experiments, as the plots in docs/figures.

python -m benchmarks.papers [--trials 20] [pam images correlation patches weak traces]
"""

import argparse
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import streambss as bss
from benchmarks import baselines, scenes
from streambss import metrics

FIGURES = Path(__file__).parent.parent / "docs" / "figures"
SNRS = range(0, 31, 5)
METHODS = {
    "published max-abs": partial(baselines.fit_published, pruned=True),
    "volume (eq. 7)": baselines.fit_volume,
    "FastICA": baselines.fit_fastica,
    "streambss": lambda samples: bss.Separator(samples.shape[1]).fit(samples).components_,
}


def plot_curves(axis, title, steps, trials, trial, methods=METHODS):
    """Plot each method's mean score. `trial(step)` gives samples, and how to score a matrix."""
    table = np.zeros((len(methods), len(steps)))
    for (column, step), _ in product(enumerate(steps), range(trials)):
        samples, score = trial(step)
        table[:, column] += [score(method(samples)) / trials for method in methods.values()]
    for name, line in zip(methods, table, strict=True):
        axis.plot(steps, line, "o-", markersize=3, label=name)
        print(f"{title}: {name}", line.round(1), flush=True)
    axis.set_title(title, fontsize=10)
    axis.grid(alpha=0.3)


def create_panels(rows, columns):
    size = 3.3 * columns + 1.2, 2.5 * rows + 0.8
    return plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")


def save_figure(figure, name, x_label=None, y_label=None):
    if x_label:
        figure.supxlabel(x_label, fontsize=10)
        figure.supylabel(y_label, fontsize=10)
        figure.axes[0].legend(fontsize=8)
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png", dpi=90)


def list_corners(count):
    return np.array(list(product([-1.0, 1.0], repeat=count)))


def pam(rng, trials):
    figure, axes = create_panels(2, 3)
    laws = {"equiprobable": [0.25] * 4, "multimodal": [0.375, 0.125, 0.125, 0.375]}
    for axis, (law, count) in zip(axes.flat, product(laws, (2, 5, 10)), strict=True):

        def trial(snr, law=law, count=count):
            symbols = rng.choice([-3.0, -1, 1, 3], (1000, count), p=laws[law])
            sent = np.vstack([symbols, 3 * list_corners(count)])
            samples = scenes.add_noise(rng, sent @ rng.standard_normal((count, count)), snr)
            return samples, lambda w: 100 * metrics.symbol_error_rate(symbols, samples[:1000] @ w.T)

        plot_curves(axis, f"{count} sources, {law}", SNRS, trials, trial)
    save_figure(figure, "pam", "SNR (dB)", "symbol error rate (%)")


def images(rng, trials):
    figure, axes = create_panels(1, 2)
    for axis, names in zip(axes.flat, (("camera", "brick"), ("grass", "moon")), strict=True):

        def trial(snr, names=names):
            pictures = scenes.photographs(names)[::5]  # the published search is slow on them all
            samples = scenes.add_noise(rng, pictures @ rng.standard_normal((2, 2)), snr)
            return samples, lambda w: metrics.psnr(pictures, samples @ w.T).mean()

        plot_curves(axis, " and ".join(names), SNRS, max(trials // 2, 1), trial)
    save_figure(figure, "images", "SNR (dB)", "PSNR (dB)")


def correlation(rng, trials):
    figure, axes = create_panels(3, 3)
    methods = {
        **METHODS,
        "published max-abs": partial(baselines.fit_published_rotation, pruned=True),
    }  # the paper does not whiten
    for axis, (snr, count) in zip(axes.flat, product((30, 20, 10), (2, 5, 10)), strict=True):

        def trial(rho, snr=snr, count=count):
            sent = np.vstack(
                [scenes.correlated_uniform(rng, count, 1000, rho), 3**0.5 * list_corners(count)]
            )
            matrix = scenes.rotation(rng, count)
            return scenes.add_noise(rng, sent @ matrix.T, snr), lambda w: metrics.isi(w @ matrix)

        steps = (0, 0.1, 0.25, 0.5, 0.75, 0.9)
        plot_curves(
            axis, f"{count} sources, {snr} dB SNR", steps, max(trials // 2, 1), trial, methods
        )
    save_figure(figure, "correlation", "correlation", "ISI (dB)")


def create_projected_methods(count):
    """The methods after projection on the top principal components; streambss counts for itself."""

    def after(method, samples):
        top = np.linalg.eigh(np.cov(samples.T))[1][:, -count:]
        return method(samples @ top) @ top.T

    methods = {name: lambda x, method=method: after(method, x) for name, method in METHODS.items()}
    return {**methods, "streambss": lambda x: bss.Separator("auto").fit(x).components_}


def patches(rng, trials):
    pictures = scenes.photographs(scenes.PHOTOGRAPHS).T.reshape(-1, 512, 512)
    views = np.lib.stride_tricks.sliding_window_view(pictures, (12, 12), axis=(1, 2))
    samples = views[tuple(rng.integers(size, size=17_000) for size in views.shape[:3])]
    samples = samples.reshape(-1, 144) - samples.reshape(-1, 144).mean(axis=0)
    unmixing = baselines.fit_fastica(samples)
    basis, strong = np.linalg.inv(unmixing), rng.choice(144, 20, replace=False)
    basis /= np.linalg.norm(basis, axis=0)  # so that strengths are those of eq. 5
    basis[:, strong] *= 100
    boosted = samples @ unmixing.T @ basis.T
    figure, axes = plt.subplots(5, 1, figsize=(10, 4.2), layout="constrained")
    shown = {"the 20 strong basis functions": basis[:, strong]}
    for name, method in create_projected_methods(20).items():
        found = method(boosted)
        title = f"{name}: {len(found)} outputs, ISI {metrics.isi(found @ basis):.0f} dB"
        print(title)
        columns = np.cov(boosted.T) @ found.T
        shown[title] = metrics.match(basis[:, strong], columns)
    for axis, (title, columns) in zip(axes, shown.items(), strict=True):
        tiles = (columns / np.abs(columns).max(axis=0)).T.reshape(-1, 12, 12)
        axis.imshow(np.hstack(np.pad(tiles, ((0, 0), (0, 0), (0, 1)), constant_values=1)), "gray")
        axis.set_title(title, fontsize=9)
        axis.axis("off")
    save_figure(figure, "patches")


def weak(rng, trials):
    figure, axes = create_panels(1, 2)
    methods = {
        **create_projected_methods(4),
        "streambss": lambda x: bss.Separator(4).fit(x).components_,
    }
    for axis, kind in zip(axes.flat, ("uniform", "skewed"), strict=True):

        def trial(strength, kind=kind):
            matrix = scenes.mixing_matrix(rng, 12) * np.where(np.arange(12) < 4, 1, strength)
            samples = scenes.sources(rng, [kind] * 12, 10_000) @ matrix.T
            return samples, lambda w: metrics.isi(w @ matrix[:, :4])

        steps = (0.003, 0.01, 0.03, 0.1, 0.3, 0.6)
        plot_curves(
            axis, f"4 strong and 8 weak, {kind}", steps, max(trials // 2, 1), trial, methods
        )
        axis.set_xscale("log")
    save_figure(figure, "weak", "strength of the weak sources", "ISI among the strong (dB)")


def traces(rng, trials):
    """The README's picture."""
    time = np.arange(30_000)
    beats = np.exp(-(((time % 131) - 60) ** 2) / 18)
    sources = np.column_stack(
        [np.sin(time / 11), time % 173, beats, rng.choice([-1, 1], 1200).repeat(25)]
    )
    mixed = scenes.mix_sources(rng, scenes.standardise(sources), 40)[0]
    figure, axes = plt.subplots(1, 2, figsize=(10, 2.6), layout="constrained")
    shown = {"mixed": mixed, "separated": bss.Separator().process(mixed)}
    for axis, (title, signals) in zip(axes, shown.items(), strict=True):
        last = signals[-600:] - signals[-600:].min(axis=0)
        axis.plot(last / last.max(axis=0) + 1.25 * np.arange(4), linewidth=1)
        axis.set_title(title)
        axis.axis("off")
    save_figure(figure, "traces")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    everything = ["pam", "images", "correlation", "patches", "weak", "traces"]
    parser.add_argument("plots", nargs="*", default=everything)
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for plot in options.plots:
        globals()[plot](np.random.default_rng(0), options.trials)
