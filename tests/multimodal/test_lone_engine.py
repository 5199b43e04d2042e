"""The scenarios on tiny models with random projectors, against an engine that runs each chat alone."""

import gguf
import numpy as np
import pytest

import llamabind as lb
from tests.multimodal import scenarios
from tests.multimodal.scenarios import ask, engine, image, user
from tests.support import random_projector, trained_longer


def qwen_projector(path, n_embd, width=32):
    """Qwen3-VL's encoder with one layer. An image takes fewer positions than cells."""
    writer, random = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0)
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", "qwen3vl_merger")
    sizes = {"embedding_length": width, "feed_forward_length": width, "projection_dim": n_embd}
    sizes |= {"attention.head_count": 1, "block_count": 1, "image_size": 128, "patch_size": 16}
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    shapes = dict.fromkeys(["v.patch_embd.weight", "v.patch_embd.weight.1"], (width, 3, 16, 16))
    shapes |= {"v.patch_embd.bias": (width,), "v.position_embd.weight": (64, width)}
    shapes |= {"mm.0.weight": (4 * width, 4 * width), "mm.0.bias": (4 * width,)}
    shapes |= {"mm.2.weight": (n_embd, 4 * width), "mm.2.bias": (n_embd,)}
    layer = dict.fromkeys(["attn_out", "ffn_up", "ffn_down"], (width, width))
    layer |= {"attn_qkv": (3 * width, width), "ln1": (width,), "ln2": (width,)}
    for name, shape in layer.items():
        shapes |= {f"v.blk.0.{name}.weight": shape, f"v.blk.0.{name}.bias": shape[:1]}
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


PROJECTORS = {"qwen35": qwen_projector, "qwen2vl": qwen_projector, "gemma2": random_projector}


@pytest.fixture(scope="module", params=PROJECTORS)
def model(request, tmp_path_factory):
    path = trained_longer(request.param, tmp_path_factory.mktemp("long"))
    width = gguf.GGUFReader(path).fields[f"{request.param}.embedding_length"].contents()
    projector = PROJECTORS[request.param](tmp_path_factory.mktemp("vlm") / "p.gguf", width)
    with lb.Model(path, projector=projector) as model:
        yield model


@pytest.fixture
def attach():
    return image


@pytest.fixture
def check(model):
    def check(messages, result):
        with engine(model, max_parallel=1) as lone:
            expected = ask(lone, messages, cache=False)
        for ours, theirs in zip(result.logprobs, expected.logprobs, strict=True):
            ranked = [[each.logprob for each in one.top] for one in (ours, theirs)]
            assert ranked[0] == pytest.approx(ranked[1], abs=0.01)
            if ours.token != theirs.token:  # a near tie, after which the two may part
                break

    return check


class TestAgainstALoneEngine(scenarios.Scenarios):
    pass


@pytest.mark.parametrize("limit", [4, 40, 72])
def test_an_image_is_scaled_down_to_max_image_tokens(model, limit):
    with engine(model, max_image_tokens=limit) as llm:
        for index in (0, 1):
            size = sum(token < 0 for token in llm.chat_tokens([user(image(index))]))
            assert limit // 2 <= size <= limit
        assert ask(llm, [user(image(0), "What?")]).tokens


def test_the_cache_tells_sizes_of_one_image_apart(model):
    with engine(model, max_image_tokens=40) as small, engine(model) as large:
        tokens = [set(llm.chat_tokens([user(image(0))])) for llm in (small, large)]
    assert all(token >= 0 for token in tokens[0] & tokens[1])
