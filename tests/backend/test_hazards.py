import json
import subprocess
import sys

import pytest

from tests.backend.hazards import CASES
from tests.support import ROOT


@pytest.fixture(scope="module")
def process(quick):
    command = [sys.executable, "-m", "tests.backend.hazards"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_process_survives_in_silence(process):
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.parametrize("name", CASES)
def test_a_typed_error_and_the_context_still_works(process, name):
    outcomes = {row[0]: row[1:] for row in map(json.loads, process.stdout.splitlines())}
    typed, message, afterwards = outcomes[name]
    assert typed, message
    assert CASES[name][0] in message
    assert afterwards == " Paris"
