"""Interrupting the command, and checking that `--resume` reproduces an uninterrupted run."""

from pathlib import Path

import pytest

from streambss.io.writer import Writer
from streambss.jobs.checkpoint import Checkpoint
from tests.support.command import invoke_command, list_file_names, run_command


def interrupt_command(*arguments):
    """Run the command, with Ctrl-C after the first block that follows a checkpoint."""
    append = Writer.append

    def append_and_interrupt(*append_arguments):
        append(*append_arguments)
        # A checkpoint from the analysis pass has no output to continue.
        if any(Checkpoint.load(path).writer_position for path in Path().rglob("*.checkpoint")):
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Writer, "append", append_and_interrupt)
        result = invoke_command(*arguments)
    assert result.exit_code == 130
    assert "--resume" in result.stderr


def check_resume_is_identical(directory, *arguments, outputs):
    """Assert that a resumed job gives the same `outputs`, summary and files in `directory`."""
    expected_lines = run_command(*arguments).stderr.splitlines()
    expected_names = list_file_names(directory)
    expected_bytes = {name: Path(name).read_bytes() for name in outputs}
    for name in outputs:
        Path(name).unlink()
    interrupt_command(*arguments)
    assert not any(Path(name).exists() for name in outputs)
    assert run_command(*arguments, "--resume").stderr.splitlines()[-4:] == expected_lines[-4:]
    assert [name for name in outputs if Path(name).read_bytes() != expected_bytes[name]] == []
    assert list_file_names(directory) == expected_names
