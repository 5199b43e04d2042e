"""Checks of the Makefile that build nothing. Most of its targets are too slow to run often."""

import os
import re
import subprocess

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.checkout, pytest.mark.posix]
RULES = re.findall(r"^([a-z][a-z -]*):(?!=)", (ROOT / "Makefile").read_text("utf-8"), re.M)
TARGETS = sorted({target for rule in RULES for target in rule.split()})


def commands_of(target):
    """The commands of a target and of its prerequisites, each as make would give it to a shell."""
    # Even a dry run executes the lines that contain $(MAKE), so MAKE is a command that does nothing.
    make = ["make", "--dry-run", "--always-make", "MAKE=true", "TESTS=tests", target]
    printed = subprocess.check_output(make, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    return re.split(r"(?<!\\)\n", printed.strip())


def test_every_command_parses():
    assert {"demo", "test", "test-examples", "test-cuda"} <= set(TARGETS)
    targets = {command: target for target in TARGETS for command in commands_of(target)}
    # One shell for each command, because an unclosed quote in one could close that of another.
    broken = [
        f"{target}: {command}"
        for command, target in targets.items()
        if subprocess.run(["sh", "-n", "-c", command]).returncode
    ]
    assert broken == []


def test_contributing_lists_exactly_the_targets():
    rows = re.findall(r"^\| (`make [^|]*)", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.M)
    listed = set(re.findall(r"`(?:make )?([a-z-]+)", " ".join(rows)))
    assert listed | {"help"} == set(TARGETS)


def test_the_manual_and_the_tests_name_only_targets_that_exist():
    files = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
    unknown = [
        f"{file.name}: make {target}"
        for file in [*files, *ROOT.glob("tests/**/*.py")]
        for target in re.findall(r"`make ([a-z][a-z-]*)", file.read_text("utf-8"))
        if target not in TARGETS
    ]
    assert unknown == []
