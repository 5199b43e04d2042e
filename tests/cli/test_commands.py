from click.testing import CliRunner

import llamabind as lb
from llamabind.backend import system
from llamabind.capi import _loader
from llamabind.cli import main
from tests import checkpoints
from tests.support import rewrite_gguf


def run(*args, **options):
    runner = CliRunner()
    runner.mix_stderr = False  # as it is from click 8.2 on
    return runner.invoke(main, list(map(str, args)), catch_exceptions=False, **options)


def test_complete(quick):
    assert run("complete", quick.path, "The capital of France is", "-n", 1).stdout == " Paris\n"
    sampled = [
        run("complete", quick.path, "Once", "-n", 12, "--seed", seed).stdout for seed in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]


def test_complete_samples_as_the_model_says(quick, tmp_path):
    path = rewrite_gguf(quick.path, tmp_path / "m.gguf", {"general.sampling.top_k": 1})
    greedy = run("complete", path, "Once", "-n", 12).stdout
    assert run("complete", path, "Once", "-n", 12, "--temperature", 5).stdout == greedy


def test_an_error_is_one_line():
    result = run("complete", "absent.gguf", "Hi")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert "absent.gguf does not exist" in result.stderr


def test_convert(tmp_path):
    checkpoints.make(tmp_path)
    assert run("convert", tmp_path, tmp_path / "m.gguf", "--quantize", "Q8_0").exit_code == 0
    assert lb.Model(tmp_path / "m.gguf").metadata["general.file_type"] == 7


def test_doctor():
    lines = dict(line.split(maxsplit=1) for line in run("doctor").stdout.splitlines() if line)
    assert lines["llamabind"] == lb.__version__
    assert lines["llama.cpp"] == _loader.build_info()["pin"]
    assert lines["CPU"].startswith("variant ")
    assert lines["cpu"] == "loaded"
    for backend in set(_loader.GPU_BACKENDS) - {_loader.build_info()["backend"], *system.plugins()}:
        assert "not built in" in lines[backend]
