"""Loading the room's kernels in advance, so that the first blocks of a stream do not wait."""

from functools import cache

import numpy as np

from streambss.room.features import create_windows
from streambss.room.spatial_model import SpatialModel
from streambss.room.wiener_separator import WienerSeparator

# A frame's length is set in seconds, so a low rate reaches every kernel with little work.
SAMPLERATE = 2000
BURST_SAMPLES = 256
BURST_COUNT = 12


@cache
def load_kernels() -> None:
    """Compile each kernel or load it from the cache, once in a process, by separating noise."""
    windows = create_windows(SAMPLERATE, low_delay=False)
    model = SpatialModel(2, 2, windows.analysis, SAMPLERATE)
    bursts = np.random.default_rng(0).standard_normal((BURST_COUNT, BURST_SAMPLES, 2))
    bursts[::2] /= 100
    for burst in bursts:
        model.push_samples(burst)
    model.finalize_estimates()
    WienerSeparator(model.snapshot, windows, SAMPLERATE, None).push_samples(burst, model.snapshot)
