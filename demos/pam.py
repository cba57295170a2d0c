"""Recover five 4-PAM transmitters from five noisy antennas, with no training symbols."""

import numpy as np

import streambss as bss

rng = np.random.default_rng(0)
symbols = rng.choice([-3, -1, 1, 3], (20_000, 5))
received = symbols @ (np.eye(5) + 0.4 * rng.standard_normal((5, 5)))
received += 0.03 * received.std() * rng.standard_normal(received.shape)

separated = bss.Separator().fit_transform(received)
for name, signals in (("received", received), ("separated", separated)):
    print(f"{name}: {bss.metrics.symbol_error_rate(symbols, signals):.2%} of symbols wrong")
