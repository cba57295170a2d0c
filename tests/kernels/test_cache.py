"""The JIT cache after an upgrade."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import streambss

KERNEL_SOURCE = """
from streambss._kernels.jit import jit_kernel
from streambss.constants import FACTOR

@jit_kernel
def scale_value(value):
    return FACTOR * value

print(scale_value(7), sum(scale_value.stats.cache_hits.values()))
"""


def test_kernel_is_recompiled_when_another_module_changes(tmp_path):
    package = tmp_path / "streambss"
    shutil.copytree(Path(streambss.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    (package / "example.py").write_text(KERNEL_SOURCE)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_DISABLE_JIT": "0"}

    def run_kernel(factor):
        """Return the kernel's result, and whether it was loaded from the cache."""
        (package / "constants.py").write_text(f"FACTOR = {factor}\n")
        command = [sys.executable, "-B", "-c", "import streambss.example"]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert [run_kernel(2), run_kernel(2), run_kernel(3)] == [["14", "0"], ["14", "1"], ["21", "0"]]
