"""Programs keep working, and stored files keep opening."""

import dataclasses
import inspect
import json
import os
import pickle
import shutil
import time
import typing

import numpy as np
import pytest

import llamabind as lb
from llamabind.backend import statefile
from llamabind.backend.settings import Settings
from tests import checkpoints, public_api
from tests.cli.test_commands import run
from tests.support import ROOT, run_python

FIXTURES = ROOT / "tests" / "fixtures"
PREFIX_NAME = "v1-5820422fea0600b4-16294b0b5314e97d.prefix"


def test_the_public_api_is_the_snapshot():
    recorded, present = set(public_api.SNAPSHOT.read_text().splitlines()), set(public_api.lines())
    assert present == recorded, "if this change is intended, run `make api`"


@pytest.mark.parametrize("name", lb.__all__)
def test_an_export_goes_by_its_public_name(name):
    export = getattr(lb, name)
    assert export.__module__ == "llamabind"
    assert pickle.loads(pickle.dumps(export)) is export
    if dataclasses.is_dataclass(export):
        assert {f.name for f in dataclasses.fields(export)} <= typing.get_type_hints(export).keys()
    members = vars(export).values() if isinstance(export, type) else [export]
    for function in filter(inspect.isfunction, members):
        if not function.__name__.startswith("_"):
            assert f"def {function.__name__}(" in inspect.getsource(function)


def test_a_value_has_its_public_name_before_its_class_is_asked_for():
    code = """
        import pickle
        print(type(device := lb.devices()[0]), b"runtime" in pickle.dumps(device))
    """
    assert run_python(code) == "<class 'llamabind.Device'> False"


@pytest.fixture
def model(tmp_path):
    checkpoints.make(tmp_path)
    with lb.Model(lb.convert(tmp_path, tmp_path / "m.gguf", quantize="F32")) as model:
        yield model


def unpacked(name, folder):
    """The samples are kept as hexadecimal text."""
    (folder / name).write_bytes(bytes.fromhex((FIXTURES / f"{name}.hex").read_text()))
    return folder / name


def test_a_version_1_context_opens(model, tmp_path):
    saved, fresh = model.context(), model.context()
    saved.load(unpacked("context-v1", tmp_path))
    fresh.decode([1, 40, 50])
    assert saved.memory.tokens() == [1, 40, 50]
    for ctx in (saved, fresh):
        ctx.decode([60])
    np.testing.assert_allclose(saved.logits(), fresh.logits(), atol=0.01)


def test_a_version_1_cache_opens(model, tmp_path):
    with lb.Engine(model) as llm:
        llm.load_cache(unpacked("cache-v1", tmp_path))
        assert (
            llm.generate([1, 40, 50, 60], max_tokens=1, cache="ann").result().usage.cached_tokens
            == 3
        )


@pytest.mark.parametrize(
    ("sample", "age", "reused"),
    [("prefix-v1-digest", 60, 64), ("prefix-v1", 0, 64), ("prefix-v1", 60, 0)],
)
def test_a_version_1_prefix_opens(model, tmp_path, sample, age, reused):
    """Its name is for the pin that wrote it. Under another, it is only to be left alone.

    The sample with no digest of the weights is not trusted for a model that was written after it.
    """
    (folder := tmp_path / "cache").mkdir()
    file = unpacked(sample, tmp_path).rename(folder / PREFIX_NAME)
    os.utime(file, (time.time() - age,) * 2)
    is_current = statefile.peek(file)["engine"] == statefile.engine(Settings().cache_format())
    with lb.Engine(model, cache_dir=folder) as llm:
        result = llm.generate(range(1, 66), max_tokens=1, cache="ann").result()
    assert result.usage.cached_tokens == (reused if is_current else 0)
    assert file.exists()


def test_batch_output_resumes(model, tmp_path):
    (tmp_path / "in").write_text('{"id": "a", "text": "Hi"}\n{"id": "b", "text": "Ho"}\n')
    out = shutil.copy(FIXTURES / "batch-output.jsonl", tmp_path / "out")
    assert run("batch", model.path, tmp_path / "in", "-o", out, "-n", 1).exit_code == 0
    assert [json.loads(line)["id"] for line in out.read_text().splitlines()] == ["a", "b"]


@pytest.mark.parametrize("version", [2, 3])
def test_batch_output_with_a_run_resumes(model, tmp_path, version):
    (tmp_path / "in").write_text('{"id": "a", "text": "Hi"}\n{"id": "b", "text": "Ho"}\n')
    out = shutil.copy(FIXTURES / f"batch-output-v{version}.jsonl", tmp_path / "out")
    assert run("batch", model.path, tmp_path / "in", "-o", out, "-n", 1, "--keep").exit_code == 0
    assert [json.loads(line)["id"] for line in out.read_text().splitlines()] == ["a", "b"]
