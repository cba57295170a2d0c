"""Detection during a stream, on a second thread, with results that do not depend on timing."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from streambss.artifacts.analysis import AnalysisBuffer, AnalysisSnapshot
from streambss.artifacts.detection import Detections
from streambss.artifacts.mains import HumCanceller
from streambss.block import Array
from streambss.processor import extract_state, prefix_state

# Detection runs after each of the first frames, and later, when less is new, after one in three.
INITIAL_FRAME_COUNT, LATER_FRAME_INTERVAL = 20, 3


def load_dependencies() -> None:
    """Import scipy's subpackages and compile the kernel, which would stall a live call."""
    for name in ("fft", "interpolate", "linalg", "ndimage", "signal", "sparse"):
        importlib.import_module(f"scipy.{name}")
    HumCanceller(1, 1.0).estimate_hum(np.zeros((1, 1)))


class BackgroundDetector:
    """Starts a detection at the end of a frame, and returns its result at the end of the next."""

    def __init__(
        self,
        buffer: AnalysisBuffer,
        names: Sequence[str],
        detect: Callable[[AnalysisSnapshot], Detections],
    ) -> None:
        self._buffer, self._names, self._detect = buffer, names, detect
        self._pending: Future[Detections] | Detections | None = None

    @property
    def remaining_capacity(self) -> int:
        """The number of samples until the end of the frame."""
        return self._buffer.remaining_capacity

    def push_samples(self, samples: Array) -> Detections | None:
        """Add at most `remaining_capacity` samples, and return the result that is due, if any."""
        previous_count = self._buffer.frame_count
        self._buffer.push_samples(samples)
        if (count := self._buffer.frame_count) == previous_count:
            return None
        result, self._pending = self._wait_for_result(), None
        if count <= INITIAL_FRAME_COUNT or count % LATER_FRAME_INTERVAL == 0:
            executor = ThreadPoolExecutor(1, "artifact-detection")
            self._pending = executor.submit(self._detect, self._buffer.take_snapshot())
            executor.shutdown(wait=False)
        return result

    def _wait_for_result(self) -> Detections | None:
        return self._pending.result() if isinstance(self._pending, Future) else self._pending

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_pending": self._wait_for_result()}

    def get_state(self) -> dict[str, Array]:
        result = self._wait_for_result()
        return {
            "has_result": np.array(result is not None),
            **prefix_state("result", (result or Detections()).get_state(self._names)),
            **prefix_state("buffer", self._buffer.get_state()),
        }

    def set_state(self, state: Mapping[str, Array]) -> None:
        result = Detections.from_state(self._names, extract_state("result", state))
        self._pending = result if state["has_result"] else None
        self._buffer.set_state(extract_state("buffer", state))
