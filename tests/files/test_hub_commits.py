"""Which commit of a hub repository is loaded."""

import shutil
import subprocess

import pytest

from tests import checkpoints
from tests.files.test_hub import server  # noqa: F401
from tests.files.test_stored import command, hub  # noqa: F401
from tests.support import rewrite_gguf, run_python, tiny_path

OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def site(request):
    return request.getfixturevalue("hub")


def upload(site, name, commit):
    rewrite_gguf(tiny_path("llama"), site.root / "acme/tiny/tiny-Q8_0.gguf", {"general.name": name})
    site.commit = commit * 40


def loaded(site, source="acme/tiny:Q8_0", key="general.name", **env):
    """A value of the model's header, after any warnings."""
    code = """
        import logging
        logging.basicConfig(stream=sys.stdout)
        print(lb.inspect(sys.argv[1]).metadata[sys.argv[2]])
    """
    return run_python(code, source, key, env=site.env | env)


def download_with_another_program(site, repository, *files):
    code = """
        from huggingface_hub import hf_hub_download
        for file in sys.argv[2:]:
            hf_hub_download(sys.argv[1], file)
    """
    run_python(code, repository, *files, env=site.env | {"HF_HUB_DISABLE_PROGRESS_BARS": 1})


def test_pull_fetches_the_latest_or_fails(site):
    upload(site, "first", "a")
    command(site, "pull", "acme/tiny:Q8_0")
    upload(site, "second", "b")
    command(site, "pull", "acme/tiny:Q8_0")
    assert loaded(site, **OFFLINE) == "second"
    site.failures.append((403, {}))
    with pytest.raises(subprocess.CalledProcessError):
        command(site, "pull", "acme/tiny:Q8_0")


def test_pull_converts_the_latest(site):
    command(site, "pull", "acme/raw")
    checkpoints.make(site.root / "acme/raw", shards=2, max_position_embeddings=1024)
    site.commit = "b" * 40
    command(site, "pull", "acme/raw")
    assert loaded(site, "acme/raw", "llama.context_length", **OFFLINE) == "1024"


def test_loading_follows_the_reference_that_another_program_moved(site):
    upload(site, "first", "a")
    assert loaded(site) == "first"
    upload(site, "second", "b")
    download_with_another_program(site, "acme/tiny", "tiny-Q8_0.gguf")
    assert [loaded(site, **OFFLINE), loaded(site)] == ["second", "second"]
    upload(site, "third", "c")
    shutil.rmtree(site.env["LLAMABIND_CACHE"])
    assert loaded(site) == "second"


def test_a_model_opens_offline_after_another_file_moved_the_reference(site):
    upload(site, "first", "a")
    assert loaded(site) == "first"
    upload(site, "second", "b")
    command(site, "pull", "acme/tiny:F16")
    warning, name = loaded(site, **OFFLINE).splitlines()
    assert ("earlier download" in warning, name) == (True, "first")
    assert loaded(site) == "second"


def test_a_conversion_from_part_of_a_commit_is_not_kept_for_the_whole(site):
    needed = [path.name for path in (site.root / "acme/raw").iterdir()]
    (site.root / "acme/raw/chat_template.jinja").write_text("Mine")
    download_with_another_program(site, "acme/raw", *needed)
    assert loaded(site, "acme/raw", **OFFLINE) == "raw"
    assert loaded(site, "acme/raw", "tokenizer.chat_template") == "Mine"


def test_a_download_needs_no_stderr(site):
    code = "sys.stderr = None; print(lb.inspect('acme/raw', progress=True).architecture)"
    assert run_python(code, env=site.env) == "llama"
