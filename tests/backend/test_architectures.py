"""Runs every architecture that llama.cpp can generate through `Engine`. Use `make test-slow`."""

import subprocess

import pytest

from tests import tiny
from tests.support import ROOT, python_command

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
RUN = """
    prompt = [(i * i + 5) % 128 for i in range(60)]
    options = {"temperature": 0, "max_tokens": 1, "logprobs": 0}
    try:
        with lb.Engine(sys.argv[1], n_ctx=512, threads=1) as llm:
            llm.generate([*prompt, 1], **options | {"max_tokens": 4}).result()
            shared, fresh = (llm.generate([*prompt, 2], cache=cache, **options).result() for cache in (True, False))
    except lb.Error as error:
        sys.exit(print("refused:", error))
    assert shared.usage.cached_tokens == 60, shared.usage
    assert abs(shared.logprobs[0].logprob - fresh.logprobs[0].logprob) < 0.01, (shared.logprobs, fresh.logprobs)
"""


def test_each_runs_twice_with_a_shared_prefix(tmp_path):
    paths, failed, refused = (
        tiny.generate(ROOT / "build/cpu/test-llama-archs", tmp_path, ()),
        {},
        {},
    )
    for path in paths:
        tiny.sensitize(path)
        done = subprocess.run(python_command(RUN, path), capture_output=True, text=True)
        if done.returncode:
            failed[path.stem] = done.stderr.strip()[-200:]
        elif done.stdout:
            refused[path.stem] = done.stdout.strip()
        path.unlink()
    print(
        f"{len(paths)} models",
        *(f"{name}: {why}" for name, why in (refused | failed).items()),
        sep="\n",
    )
    assert len(paths) > 100
    # llama.cpp's own logits for this one change with the size of the batch, in a plain context too.
    assert set(failed) <= {"cogvlm-dense"}
    assert all(
        "needs a text generator" in why or "cannot generate" in why for why in refused.values()
    )
