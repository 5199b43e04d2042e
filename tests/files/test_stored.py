"""Hub names as people spell them, and what is kept on this machine."""

import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import scan_cache_dir

from llamabind.files import file_selection, names
from tests.files.test_hub import open_models, server  # noqa: F401
from tests.support import rewrite_gguf, run_python, tiny_path


@pytest.fixture
def hub(request):
    return request.getfixturevalue("server")


def command(hub, *arguments, answer=""):
    line = [sys.executable, "-m", "llamabind", *arguments]
    options = {"env": os.environ | hub.env, "capture_output": True, "text": True}
    return subprocess.run(line, input=answer, check=True, **options).stdout


@pytest.mark.parametrize(
    ("text", "selector", "revision"),
    [
        ("hf.co/o/r:Q4_K_M", "Q4_K_M", None),
        ("https://huggingface.co/o/r", "", None),
        ("https://huggingface.co/o/r/resolve/main/a%20b.gguf?download=true", "a b.gguf", None),
        ("https://huggingface.co/o/r/blob/v2/sub/m.gguf", "sub/m.gguf", "v2"),
        ("hf://o/r@v2/m.gguf", "m.gguf", "v2"),
        ("o/r/m.gguf", "m.gguf", None),
    ],
)
def test_spellings(text, selector, revision):
    assert names.parse(text)[:3] == ("o/r", selector, revision)


def test_a_model_and_its_projector_are_told_from_the_other_files():
    others = ["imatrix.gguf", "mtp-m-Q8_0.gguf", "mmproj-F16.gguf", "m-F16.gguf"]
    assert file_selection.matching([*others, "m-Q8_0.gguf"], "Q8_0") == ["m-Q8_0.gguf"]
    assert file_selection.matching([*others, "m-Q8_0.gguf", "m-Q4_K_M.gguf"], "") == [
        "m-Q4_K_M.gguf"
    ]
    assert file_selection.matching(others, "") == ["m-F16.gguf"]
    nested = [f"{size}/{name}" for size in "ab" for name in ("m.gguf", "mmproj.gguf")]
    assert file_selection.projector(nested, "b/m.gguf", lambda file: False) == "b/mmproj.gguf"


def test_a_busy_hub_is_asked_again(hub):
    hub.failures += [(status, {"Retry-After": "0"}) for status in (429, 503)]
    assert (
        open_models(hub, "hf.co/acme/tiny:Q8_0", "acme/tiny/tiny-Q8_0.gguf")
        == ["tiny-Q8_0.gguf"] * 2
    )


def test_main_moves_to_a_new_upload_when_it_is_asked_for(hub):
    def name_at(revision):
        code = (
            f'print(lb.inspect("acme/tiny:Q8_0", revision={revision!r}).metadata["general.name"])'
        )
        return run_python(code, env=hub.env)

    def upload(name, commit):
        path = hub.root / "acme/tiny/tiny-Q8_0.gguf"
        rewrite_gguf(tiny_path("llama"), path, {"general.name": name})
        hub.commit = commit * 40

    upload("first", "a")
    assert name_at(None) == "first"
    upload("second", "b")
    assert [name_at(None), name_at("main"), name_at(None)] == ["first", "second", "second"]


def test_what_was_pulled_opens_from_a_copy_offline(hub, tmp_path):
    assert "mmproj-Q8_0.gguf" in command(hub, "pull", "acme/tiny:Q8_0")
    copy = shutil.move(hub.env["HF_HOME"], tmp_path / "elsewhere")
    assert (copy / "hub/models--acme--tiny/refs/main").is_file()
    env = {"HF_HOME": str(copy), "HF_HUB_CACHE": str(copy / "hub"), "HF_HUB_OFFLINE": "1"}
    assert open_models(hub, "acme/tiny:Q8_0", **env) == ["tiny-Q8_0.gguf"]


def test_list_shows_what_rm_frees_and_downloads_go_only_when_asked(hub):
    def kinds():
        return sorted(line.split()[1] for line in command(hub, "list").splitlines())

    command(hub, "pull", "acme/raw")
    assert kinds() == ["conversion", "download"]
    command(hub, "rm", "acme/raw", answer="n\n")
    assert kinds() == ["download"]
    command(hub, "rm", "acme/raw", answer="y\n")
    assert kinds() == []
    assert not list(hub.root.glob("home/hub/models--*"))


FIRST_VERSION = """
    from llamabind.files import conversion
    conversion.CONVERTER_VERSION = 1
    print(lb.Model("acme/raw").path)
"""


def test_a_conversion_of_the_first_version_opens_offline_without_its_source(hub):
    earlier = run_python(FIRST_VERSION, env=hub.env).strip()
    shutil.rmtree(hub.env["HF_HOME"])
    now = run_python('print(lb.Model("acme/raw").path)', env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert os.path.samefile(now.strip(), earlier)


@pytest.mark.parametrize(
    ("selector", "chosen"),
    [
        ("Quality", "m-Quality.gguf"),
        ("I-Quality", "m-I-Quality.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q6_K", "m-mtp-Q6_K.gguf"),
        ("Q8_0", "m-Q8_0.gguf"),
        ("F16", None),
    ],
)
def test_a_tag_takes_the_file_that_it_names_most_exactly(selector, chosen):
    files = ["m-I-Quality", "m-Quality", "m-UD-Q4_K_XL", "m-mtp-Q6_K", "m-mtp-Q8_0", "m-Q8_0"]
    files = [f"{name}.gguf" for name in [*files, "mtp-m-F16", "mmproj-F16"]]
    assert file_selection.matching(files, selector) == ([chosen] if chosen else [])


def test_the_hub_s_own_header_says_how_long_to_wait(hub):
    hub.failures.append((429, {"RateLimit": '"api";r=0;t=7'}))
    code = "time.sleep = print; lb.inspect('acme/tiny:Q8_0')"
    assert run_python(code, env=hub.env) == "7"


@pytest.mark.posix
def test_rm_frees_a_file_in_the_hub_s_shared_store(hub):
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    command(hub, "pull", "acme/tiny:Q8_0")
    cache = hub.root / "home" / "hub"
    [blob] = cache.glob("models--*/blobs/*")
    facts = {"xet_hash": "ab" * 32, "cache_dir": cache, "expected_size": blob.stat().st_size}
    assert store.publish_blob_to_shared_store(blob_path=str(blob), **facts)
    shared = blob.resolve()
    command(hub, "rm", "acme/tiny", answer="y\n")
    assert not shared.exists()


@pytest.mark.posix
def test_a_download_is_listed_though_its_repository_is_damaged(hub):
    """The hub's `scan_cache_dir` would leave the whole repository out."""
    command(hub, "pull", "acme/tiny:Q8_0")
    [snapshot] = hub.root.glob("home/hub/models--*/snapshots/*")
    (snapshot / "README.md").symlink_to("gone")
    assert not scan_cache_dir(hub.root / "home/hub").repos
    assert "acme/tiny:tiny-Q8_0.gguf" in command(hub, "list")
