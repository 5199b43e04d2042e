"""The order, the resuming and the detached builds of `make gpu-check`, on stand-in commands."""

import json
import os
import signal
import time
from functools import partial

import pytest

pytest.importorskip("fcntl")

from tests.gpu import check
from tests.gpu.check import Stage

pytestmark = [pytest.mark.checkout, pytest.mark.linux]

UNTIL_TOLD = "until [ -e go ]; do sleep 0.02; done"


class Rehearsal:
    def __init__(self, folder):
        self.folder = folder

    def stage(self, name, script="true", **options):
        command = ["sh", "-c", f'cd "$1"; echo {name} >>started; {script}', "sh", self.folder]
        return Stage(name, [command], **options)

    def run(self, plan, seconds=60):
        report = partial(check.write_report, self.folder, "cuda", plan)
        return check.run_plan(plan, self.folder, os.environ, time.monotonic() + seconds, report)

    def started(self):
        return (self.folder / "started").read_text().split()

    def results(self):
        saved = json.loads((self.folder / "stages.json").read_text())
        return {name: result for name, (result, _) in saved.items()}


@pytest.fixture
def trial(tmp_path):
    (folder := tmp_path / "it's a folder").mkdir()
    yield Rehearsal(folder)
    (folder / "go").touch()


def test_prebuilt_libraries_compile_nothing_and_race_first(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "PREBUILT", str(tmp_path / "lib"))
    plan = check.stages("cuda", tmp_path)
    names = [stage.name for stage in plan]
    assert not [command for stage in plan for command in stage.commands if command[0] == "cmake"]
    assert all(set(stage.needs) <= set(names[:i]) for i, stage in enumerate(plan))
    early = [stage for stage in plan if stage.name.startswith(("doctor", "time", "check"))][:4]
    assert [s.name for s in early] == ["doctor", "time defaults", "time full_cache", "check logits"]
    assert sum(stage.first_limit for stage in early) <= 8 * 60  # which leaves two for setting up
    assert all(stage.alone for stage in plan if stage.name.startswith("time"))


def test_a_failure_stops_only_the_stages_that_need_it(trial):
    plan = [
        trial.stage("peers", "echo no compiler; [ -e go ]", is_build=True),
        trial.stage("race", needs=("peers",)),
        trial.stage("logits"),
    ]
    assert not trial.run(plan)
    assert trial.started() == ["peers", "logits"]
    report = (trial.folder / "report.md").read_text()
    assert "| race | not run |" in report
    assert "no compiler" in report
    (trial.folder / "go").touch()
    assert trial.run(plan)
    assert trial.started()[2:] == ["peers", "race"]


def test_a_stage_that_hangs_is_tried_again_after_the_others(trial):
    plan = [trial.stage("race", UNTIL_TOLD, first_limit=0.5), trial.stage("logits", "touch go")]
    assert trial.run(plan)
    assert trial.started() == ["race", "logits", "race"]


def test_resuming_takes_an_interrupted_stage_before_one_that_failed(trial):
    plan = [trial.stage("bad", "false"), trial.stage("slow", UNTIL_TOLD), trial.stage("last")]
    assert not trial.run(plan, seconds=1)
    assert trial.results() == {"bad": "failed", "slow": "unfinished"}
    (trial.folder / "go").touch()
    assert not trial.run(plan)
    assert trial.started()[2:] == ["slow", "last", "bad"]


def test_a_build_goes_on_between_calls_and_is_started_once(trial):
    plan = [trial.stage("build", UNTIL_TOLD, is_build=True), trial.stage("race", needs=("build",))]
    for _ in range(2):
        assert not trial.run(plan, seconds=0.3)
        assert trial.results() == {"build": "unfinished"}
    (trial.folder / "go").touch()
    while not (trial.folder / "build.status").exists():  # it ends while no call is running
        time.sleep(0.02)
    assert trial.run(plan)
    assert trial.started() == ["build", "race"]


def test_a_build_that_was_killed_starts_again(trial):
    plan = [trial.stage("build", UNTIL_TOLD, is_build=True)]
    assert not trial.run(plan, seconds=0.5)
    os.killpg(int((trial.folder / "build.pid").read_text()), signal.SIGKILL)
    with (trial.folder / "build.lock").open() as lock:
        check.fcntl.flock(lock, check.fcntl.LOCK_EX)
    (trial.folder / "go").touch()
    assert trial.run(plan)
    assert trial.started() == ["build", "build"]
