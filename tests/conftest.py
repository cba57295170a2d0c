import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=20,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def data():
    """The folder of public recordings."""
    if "STREAMBSS_DATA" not in os.environ:
        pytest.skip("set STREAMBSS_DATA to the folder of public recordings")
    return Path(os.environ["STREAMBSS_DATA"])
