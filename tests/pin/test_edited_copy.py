"""Installing against a copy of the pin that is edited as upstream might. Run `make test-slow`."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import llamabind as lb
from tests.support import ROOT, UPSTREAM, tiny_path

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
HOME = ROOT / "build" / "off-pin"  # it stays, so that the next run compiles less
EDITS = [
    (
        "include/llama.h",
        r"LLAMA_API.*\bllama_max_parallel_sequences\(.*",
        "LLAMA_API int32_t llama_sampler_init_luck(void);",
    ),
    ("src/llama.cpp", r"\Z", "int32_t llama_sampler_init_luck(void) { return 7; }\n"),
    ("src/llama-arch.cpp", r'(LLM_ARCH_GPT2, +)"gpt2"', r'\1"gpt9"'),
    ("src/*.*", r"\btensors_by_name\b", "named_tensors"),
    ("src/models/*.*", r"\btensors_by_name\b", "named_tensors"),
    ("common/*.*", r"\btensors_by_name\b", "named_tensors"),
    ("common/*.*", r"\bcommon_fit_measure\b", "common_fit_weigh"),
    ("src/llama-grammar.cpp", r"std::lexicographical_compare\(", "(std::lexicographical_compare)("),
    ("ggml/src/ggml.c", r"(void ggml_abort\(.*\{)", r"\1\n    // edited"),
]


@pytest.fixture(scope="module")
def edited():
    copy = HOME / "llama.cpp"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(UPSTREAM, copy, ignore=shutil.ignore_patterns(".git", "*.gguf", "docs"))
    for pattern, old, new in EDITS:
        for file in copy.glob(pattern):
            text, count = re.subn(old, new, file.read_text("utf-8"))
            if count:
                file.write_text(text, "utf-8")
    return copy


@pytest.fixture(scope="module")
def python(edited):
    """Runs code in an installation against the copy. It is not optimized, to compile sooner."""
    site = HOME / "site"
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-v",
        "--no-deps",
        "--upgrade",
        "--target",
        site,
        ROOT,
    ]
    command += [f"-Cbuild-dir={HOME / 'build'}", "-Ccmake.build-type=None"]
    env = {key: value for key, value in os.environ.items() if not key.startswith("LLAMABIND_")}
    done = subprocess.run(
        command, env=env | {"LLAMABIND_LLAMA_CPP": str(edited)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-1500:]
    assert "The part 'layers' is left out" in done.stderr

    def run(code, *arguments):
        # -S keeps the checkout's own editable install out.
        paths = os.pathsep.join(
            [str(site), *(path for path in sys.path if "site-packages" in path)]
        )
        command = [sys.executable, "-S", "-c", f"import sys, llamabind as lb\n{code}", *arguments]
        done = subprocess.run(
            command, env=env | {"PYTHONPATH": paths}, cwd=HOME, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    return run


def test_the_report_names_each_change(edited):
    subprocess.run([sys.executable, ROOT / "cmake/move_pin.py", edited], check=True)
    _, *sections, sources = (ROOT / "build/pin-report.md").read_text().split("\n## ")
    new = ["llama_sampler_init_luck"]
    assert [re.findall("`(.*)`", text) for text in sections] == [
        ["llama_max_parallel_sequences"],
        [],
        new,
        new,
        ["gpt9"],
    ]
    assert re.search(r"### native/assertions.cpp: `void ggml_abort.*\+    // edited", sources, re.S)
    assert re.search(r"### native/redirect/grammar.h: .*\n\n\*\*It is gone", sources)
    assert "native/kernels" not in sources


def test_a_file_that_cannot_be_left_out_stops_the_build_while_it_configures(tmp_path):
    copy = tmp_path / "llama.cpp"
    shutil.copytree(UPSTREAM, copy, ignore=shutil.ignore_patterns(".git", "*.gguf", "docs"))
    header = copy / "common/chat.h"
    header.write_text(header.read_text().replace("common_chat_templates_init", "renamed"))
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", f"-DLLAMABIND_LLAMA_CPP={copy}"]
    done = subprocess.run(command, capture_output=True, text=True)
    said = " ".join(done.stderr.split())
    assert done.returncode
    assert re.search("native/chat.cpp does not compile.*close to the pin.*templates_init", said)


def test_capi_has_the_new_function(python):
    assert python("print(lb.capi.lib.llama_sampler_init_luck())").startswith("7\n")


def test_doctor_says_what_differs(python):
    said = python("from llamabind.cli import main; main(['doctor'])")
    assert "NOT the pin" in said
    assert len(re.findall("^left out", said, re.M)) == 2
    assert "unguarded  native/redirect/grammar.h" in said


def test_an_architecture_under_a_new_name_loads(python, tmp_path):
    path, data = tmp_path / "m.gguf", tiny_path("gpt2").read_bytes()
    path.write_bytes(data.replace(b"gpt2.", b"gpt9.").replace(b"\0gpt2", b"\0gpt9", 1))
    with pytest.raises(lb.ModelLoadError, match="unknown architecture"):
        lb.Model(path)
    code = "print(len(lb.Engine(sys.argv[1]).generate([5], max_tokens=3, ignore_eos=True).result().tokens))"
    assert python(code, path).startswith("3\n")


def test_a_renamed_private_name_costs_only_its_feature(python):
    said = python("print(lb.Model(sys.argv[1]).layer_devices)", tiny_path("llama"))
    assert "BackendError: This build lacks the part for finding a model's layers" in said
    assert "lacks the part for estimating memory" in python(
        "lb.estimate(sys.argv[1])", tiny_path("llama")
    )


def test_the_disk_cache_tells_the_builds_apart(python, tmp_path):
    with lb.Engine(tiny_path("llama"), cache_dir=tmp_path) as llm:
        llm.generate([5] * 100, max_tokens=1).result()
    code = """with lb.Engine(sys.argv[1], cache_dir=sys.argv[2]) as llm:
        print(llm.generate([5] * 100, max_tokens=1).result().usage.cached_tokens)"""
    assert python(code, tiny_path("llama"), tmp_path).startswith("0\n")
    assert len({file.name.split("-")[1] for file in tmp_path.glob("*.prefix")}) == 2
