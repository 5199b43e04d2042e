"""Only one run of `llamabind batch` writes an output at a time."""

import signal
import subprocess

import click
import pytest

from llamabind.cli.batch.reader import Line
from llamabind.cli.batch.writer import BatchOutput
from tests.support import python_command

pytestmark = pytest.mark.posix


def opened(path):
    return BatchOutput(path, iter([Line(1, "{}")]), "run", False)


def test_every_name_of_an_output_is_refused_while_it_is_written(tmp_path):
    (tmp_path / "link").symlink_to("out")
    (tmp_path / "folder").symlink_to(".")
    with opened(tmp_path / "out") as first:
        first.write(Line(1, "{}"), {"error": "failed"})
        first.retry([0], [(Line(1, "{}"), {"text": "Hi"})])  # this replaces the file
        for name in ("out", "link", "folder/out", "out"):
            with pytest.raises(click.ClickException, match="Another run"), opened(tmp_path / name):
                pass
        with opened(tmp_path / "other"):
            pass
    assert {path.name for path in tmp_path.iterdir()} == {"out", "other", "link", "folder"}


def test_a_killed_run_does_not_block_the_next(tmp_path):
    code = f"""
        import os, pathlib, signal
        from llamabind.cli.batch.writer import BatchOutput
        with BatchOutput(pathlib.Path({str(tmp_path / "out")!r}), iter([]), "run", False):
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert subprocess.run(python_command(code)).returncode == -signal.SIGKILL
    with opened(tmp_path / "out"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
