"""A few layers of popular models, with their real widths.

The vocabulary shrinks with the layers, so that the output matrix keeps its share of a step. To stay under
700 MB, a model with experts has fewer of them but uses as many, so each gets more of a prompt's tokens.
"""

from pathlib import Path

import numpy as np

from benchmarks.slices import Shape, Slice, llama


def qwen35(path: Path, main: str | None) -> Slice:
    """8 of Qwen3.5-4B's 32 layers: three of gated delta net, then one of attention."""
    file, width, hidden, n_vocab = Slice(path, "qwen35", 8, main), 2560, 9216, 248320 // 4
    file.describe(
        n_vocab,
        embedding_length=width,
        feed_forward_length=hidden,
        full_attention_interval=4,
        attention__head_count=16,
        attention__head_count_kv=4,
        attention__key_length=256,
        attention__value_length=256,
        rope__dimension_count=64,
        rope__dimension_sections=[11, 11, 10, 0],
        rope__freq_base=1e7,
        ssm__conv_kernel=4,
        ssm__inner_size=4096,
        ssm__state_size=128,
        ssm__time_step_rank=32,
        ssm__group_count=16,
    )
    file.matrix("token_embd", (n_vocab, width), file.head())
    file.floats("output_norm.weight", width)
    for i in range(file.layers):
        file.norms(i, width, "attn_norm", "post_attention_norm")
        if i % 4 == 3:
            file.matrices(
                i,
                attn_q=(8192, width),
                attn_k=(1024, width),
                attn_v=(1024, width),
                attn_output=(width, 4096),
            )
            file.norms(i, 256, "attn_q_norm", "attn_k_norm")
        else:
            file.matrices(i, attn_qkv=(8192, width), attn_gate=(4096, width), ssm_out=(width, 4096))
            file.matrices(i, ssm_alpha=(32, width), ssm_beta=(32, width))
            file.floats(f"blk.{i}.ssm_conv1d.weight", (8192, 4), 0, 0.5)
            file.floats(f"blk.{i}.ssm_dt.bias", 32, -2, 1)
            file.floats(f"blk.{i}.ssm_a", 32, -0.5, 0.1)
            file.norms(i, 128, "ssm_norm")
        file.matrices(i, ffn_gate=(hidden, width), ffn_up=(hidden, width), ffn_down=(width, hidden))
    return file


def gptoss(path: Path, main: str | None) -> Slice:
    """4 of gpt-oss-20b's 24 layers, with 8 of its 32 experts: MXFP4, and Q8_0 for the rest."""
    file = Slice(path, "gpt-oss", 4, main or "MXFP4")
    width, n_vocab, experts = 2880, 201088 // 6 // 64 * 64, 8
    file.describe(
        n_vocab,
        embedding_length=width,
        feed_forward_length=width,
        expert_feed_forward_length=width,
        expert_count=experts,
        expert_used_count=4,
        attention__head_count=64,
        attention__head_count_kv=8,
        attention__key_length=64,
        attention__value_length=64,
        attention__sliding_window=128,
        rope__freq_base=1.5e5,
        rope__scaling__type="yarn",
        rope__scaling__factor=32.0,
        rope__scaling__original_context_length=4096,
    )
    file.matrix("token_embd", (n_vocab, width), "Q4_0", 1.0)
    file.matrix("output", (n_vocab, width), "Q8_0")
    file.floats("output_norm.weight", width)
    attention = {"q": (4096, width), "k": (512, width), "v": (512, width), "output": (width, 4096)}
    for i in range(file.layers):
        file.norms(i, width, "attn_norm", "post_attention_norm")
        for name, shape in attention.items():
            file.matrix(f"blk.{i}.attn_{name}", shape, "Q8_0")
            file.floats(f"blk.{i}.attn_{name}.bias", shape[0], 0, 0.02)
        file.floats(f"blk.{i}.attn_sinks.weight", 64, 0, 1)
        file.floats(f"blk.{i}.ffn_gate_inp.weight", (experts, width), 0, width**-0.5)
        file.floats(f"blk.{i}.ffn_gate_inp.bias", experts, 0)
        for name in ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"):
            file.matrices(i, **{name: (experts, width, width)})
            file.floats(f"blk.{i}.{name}.bias", (experts, width), 0, 0.02)
    return file


def _gemma(
    file: Slice,
    n_vocab: int,
    width: int,
    hidden: int,
    heads: int,
    kv_heads: list[int],
    sliding: list[bool],
    shared: int,
    **keys: object,
) -> None:
    file.describe(
        n_vocab,
        embedding_length=width,
        feed_forward_length=hidden,
        final_logit_softcapping=30.0,
        attention__head_count=heads,
        attention__head_count_kv=kv_heads,
        attention__sliding_window_pattern=sliding,
        attention__key_length=512,
        attention__value_length=512,
        attention__key_length_swa=256,
        attention__value_length_swa=256,
        attention__shared_kv_layers=shared,
        rope__dimension_count=512,
        rope__dimension_count_swa=256,
        rope__freq_base=1e6,
        rope__freq_base_swa=1e4,
        **keys,
    )
    file.matrix("token_embd", (n_vocab, width), file.head())
    file.floats("output_norm.weight", width)
    file.writer.add_tensor("rope_freqs.weight", np.array([1] * 64 + [1e30] * 192, np.float32))
    for i in range(file.layers):
        size = 256 if sliding[i] else 512
        file.norms(i, width, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        file.norms(i, size, "attn_q_norm", mean=size**-0.5)  # Gemma 4 does not scale its scores
        file.norms(i, 1, "layer_output_scale", mean=0.8)
        file.matrices(i, attn_q=(heads * size, width), attn_output=(width, heads * size))
        if i < file.layers - shared:
            file.norms(i, size, "attn_k_norm")
            file.matrices(i, attn_k=(kv_heads[i] * size, width))
            if sliding[i] or shared:  # the larger models use their global keys as values
                file.matrices(i, attn_v=(kv_heads[i] * size, width))
        file.matrices(i, ffn_gate=(hidden, width), ffn_up=(hidden, width), ffn_down=(width, hidden))


def gemma4(path: Path, main: str | None) -> Slice:
    """7 of Gemma-4-E4B's 42 layers. Three share a cache, as 18 of its do."""
    file, width, n_vocab = Slice(path, "gemma4", 7, main), 2560, 262144 // 6 // 64 * 64
    sliding = [True, True, True, False, True, True, False]
    _gemma(
        file,
        n_vocab,
        width,
        10240,
        8,
        [2] * 7,
        sliding,
        3,
        attention__sliding_window=512,
        embedding_length_per_layer_input=256,
    )
    file.matrix("per_layer_token_embd", (n_vocab, 256 * 7), file.head(), 1 / 16)
    file.matrix("per_layer_model_proj", (256 * 7, width), "BF16")
    file.floats("per_layer_proj_norm.weight", 256)
    for i in range(file.layers):
        file.matrices(i, inp_gate=(256, width), proj=(width, 256))
        file.norms(i, width, "post_norm")
    return file


def gemma4moe(path: Path, main: str | None) -> Slice:
    """4 of Gemma-4-26B-A4B's 30 layers, with 24 of its 128 experts. Rows of 704 and 2,112 cannot be K-quants."""
    file, width, experts = Slice(path, "gemma4", 4, main), 2816, 24
    _gemma(
        file,
        262144 * 4 // 30 // 64 * 64,
        width,
        2112,
        16,
        [8, 8, 8, 2],
        [True, True, True, False],
        0,
        attention__sliding_window=1024,
        embedding_length_per_layer_input=0,
        expert_count=experts,
        expert_used_count=8,
        expert_feed_forward_length=704,
    )
    for i in range(file.layers):
        file.norms(i, width, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        file.floats(f"blk.{i}.ffn_gate_inp.weight", (experts, width), 0, 1)
        file.floats(f"blk.{i}.ffn_gate_inp.scale", width)
        file.floats(f"blk.{i}.ffn_down_exps.scale", experts)
        file.matrices(
            i, ffn_gate_up_exps=(experts, 1408, width), ffn_down_exps=(experts, width, 704)
        )
    return file


def llama8b(path: Path, main: str | None) -> Slice:
    return llama(path, Shape(), main)


def experts(path: Path, main: str | None) -> Slice:
    """As wide as Qwen3-30B-A3B."""
    shape = Shape(3, width=2048, feed_forward=768, kv_heads=4, experts=128, experts_used=8)
    return llama(path, shape, main)


FAMILIES = {make.__name__: make for make in (llama8b, experts, qwen35, gptoss, gemma4, gemma4moe)}
