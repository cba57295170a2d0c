import numpy as np
import pytest

from streambss import metrics

RNG = np.random.default_rng(4)


def test_isi_is_the_mean_of_the_outputs_decibels():
    assert metrics.isi([[0.1, -1], [2, 0.02], [0, 0]]) == pytest.approx(-30)


def test_two_outputs_with_one_source_fail():
    assert metrics.isi_per_output([[1, 0.01], [1, 0.1]]) == pytest.approx([-40, 20])


def test_si_sdr_and_psnr_ignore_order_sign_scale_and_offset():
    sources = RNG.uniform(0, 1, (200_000, 2))
    noisy = sources + sources.std() * np.array([0.1, 0.01]) * RNG.standard_normal(sources.shape)
    outputs = noisy[:, ::-1] * [-3, 0.5] + 7
    assert metrics.si_sdr(sources, outputs) == pytest.approx([20, 40], abs=0.1)
    assert metrics.psnr(sources, outputs) == pytest.approx([30.8, 50.8], abs=0.1)


def test_symbol_error_rate():
    symbols = RNG.choice([-3, -1, 1, 3], (10_000, 2))
    received = symbols.copy()
    received[:100, 0] *= -1
    assert metrics.symbol_error_rate(symbols, -0.2 * received[:, ::-1]) == 0.005
