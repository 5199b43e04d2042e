"""Compares converted vision and audio models with transformers. Run `make test-transformers`."""

import pytest

import llamabind as lb
from tests.multimodal import scenarios

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["Qwen35", "Qwen3VL", "Gemma4", "Qwen2Audio"])
def converted(request, tmp_path_factory):
    from tests.multimodal import checkpoints

    folder = tmp_path_factory.mktemp(request.param)
    checkpoint = getattr(checkpoints, request.param)(folder / "checkpoint")
    with lb.Model(lb.convert(folder / "checkpoint", folder / "m.gguf", quantize="F32")) as model:
        yield checkpoint, model


@pytest.fixture
def model(converted):
    return converted[1]


@pytest.fixture
def attach(converted):
    return scenarios.sound if "audio" in converted[0].marks[0] else scenarios.image


@pytest.fixture
def check(converted):
    def check(messages, result):
        checkpoint = converted[0]
        assert result.usage.prompt_tokens == len(checkpoint.inputs(messages)[0])
        for row, ours in zip(
            checkpoint.logprobs(messages, result.tokens), result.logprobs, strict=True
        ):
            theirs = row[[each.token for each in ours.top]]
            # llama.cpp keeps keys, values and patches in 16 bits.
            assert [each.logprob for each in ours.top] == pytest.approx(theirs, abs=0.1)

    return check


class TestAgainstTransformers(scenarios.Scenarios):
    pass
