"""The examples in the docs, and the demos that need no device, run unmodified."""

import doctest
import importlib
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from benchmarks.accuracy import create_mixture

REPOSITORY_ROOT = Path(__file__).parent.parent
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
RECORDING_DIRECTORIES = {"foetal_ecg_2500.dat": "ecg", "S001R01.edf": "eeg"}
DOCTEST_PATHS = [
    path for path in sorted(REPOSITORY_ROOT.glob("streambss/**/*.py")) if ">>>" in path.read_text()
]
pytestmark = pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")


def extract_examples(page):
    """Return the Python code blocks of `page`, except those after a "needs" comment."""
    matches = re.findall(r"(<!-- needs.*?-->\n+)?```python\n(.*?)```", page.read_text(), re.S)
    return [code for skip_comment, code in matches if not skip_comment]


@pytest.mark.parametrize(
    "page", list(filter(extract_examples, PAGE_PATHS)), ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    soundfile.write(
        "mix.wav", create_mixture("uniform", 3, 40, np.random.default_rng(0), 48_000)[0] / 8, 16_000
    )
    code = "\n".join(extract_examples(page))
    for name, directory in RECORDING_DIRECTORIES.items():
        if name in code:
            shutil.copy(request.getfixturevalue("data") / directory / name, name)
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
def test_relative_links_exist(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", DOCTEST_PATHS, ids=str)
def test_docstring_examples_pass(path):
    module = importlib.import_module(
        ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts)
    )
    assert doctest.testmod(module).failed == 0


@pytest.mark.parametrize(
    ("demo", "expected_suffix"),
    [("generators", r"ISI -[7-9]\d dB"), ("pam", r"separated: 0\.\d+% .*"), ("photographs", r"\]")],
)
def test_demo_prints_expected_result(demo, expected_suffix, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(REPOSITORY_ROOT / "demos" / f"{demo}.py"))
    assert re.search(expected_suffix + "$", capsys.readouterr().out)
