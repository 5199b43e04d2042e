"""Small random transformers checkpoints, the same on every run."""

import json
import struct

import numpy as np

TEXTS = [
    "Hello world",
    " the  quick brown fox, 12345!",
    "Zoë said: 測試\n\tok",
    "it's THE end<|end|>",
]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama3": ("LlamaForCausalLM", "llama", {"rope_scaling": LLAMA3_ROPE}),
    "mistral": ("MistralForCausalLM", "mistral", {"sliding_window": None}),
    "qwen2": ("Qwen2ForCausalLM", "qwen2", {}),
    "qwen3": ("Qwen3ForCausalLM", "qwen3", {"head_dim": 32}),
}
SIZE = 320


def write_safetensors(path, tensors):
    header, offset = {}, 0
    for name, array in tensors.items():
        header[name] = {
            "dtype": "F32",
            "shape": array.shape,
            "data_offsets": [offset, offset + array.nbytes],
        }
        offset += array.nbytes
    text = json.dumps(header).encode()
    path.write_bytes(
        struct.pack("<Q", len(text)) + text + b"".join(a.tobytes() for a in tensors.values())
    )


def _tokenizer(family):
    """The content of a tokenizer.json."""
    space = "▁" if family == "mistral" else "Ġ"
    merges = ["h e", f"{space} t", f"{space}t he", "l l", "ll o", "1 2", "3 4", "o r"]
    normalizer = splitter = processor = None
    if family == "mistral":
        alphabet = [f"<0x{i:02X}>" for i in range(256)] + sorted({*"hetlo1234rwdquickbnfx", space})
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": space}
        normalizer = {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": space}, replace],
        }
    else:
        alphabet = [chr(i) for i in (*range(33, 127), *range(161, 173), *range(174, 324))]
        digits = r"\p{N}{1,3}" if family == "llama3" else r"\p{N}"
        pattern = (
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        split = {
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Isolated",
            "invert": False,
        }
        to_bytes = dict.fromkeys(["add_prefix_space", "trim_offsets", "use_regex"], False)
        splitter = {"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel", **to_bytes}]}
    if not family.startswith("qwen"):
        single = [
            {"SpecialToken": {"id": "<s>", "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ]
        special = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
        processor = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": single,
            "special_tokens": special,
        }
    words = ["<unk>", "<s>", "<|end|>", *alphabet, *(merge.replace(" ", "") for merge in merges)]
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "added_tokens": [
            {"id": i, "content": words[i], "special": True, **plain} for i in range(3)
        ],
        "normalizer": normalizer,
        "pre_tokenizer": splitter,
        "post_processor": processor,
        "model": {
            "type": "BPE",
            "vocab": {word: i for i, word in enumerate(words)},
            "merges": merges,
            "byte_fallback": family == "mistral",
        },
    }


def make(folder, family="llama3", shards=1, **overrides):
    architecture, model_type, extra = FAMILIES[family]
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": [architecture],
        "model_type": model_type,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000.0,
        "vocab_size": SIZE,
        "tie_word_embeddings": False,
        **extra,
        **overrides,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer(family)))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "<|end|>"}')

    head = config.get("head_dim", 16)
    shapes = {
        "model.embed_tokens.weight": (SIZE, 64),
        "lm_head.weight": (SIZE, 64),
        "model.norm.weight": (64,),
    }
    layer = {
        "input_layernorm.weight": (64,),
        "post_attention_layernorm.weight": (64,),
        "self_attn.o_proj.weight": (64, 4 * head),
        "mlp.gate_proj.weight": (96, 64),
        "mlp.up_proj.weight": (96, 64),
        "mlp.down_proj.weight": (64, 96),
    }
    for name, rows in (("q", 4 * head), ("k", 2 * head), ("v", 2 * head)):
        layer[f"self_attn.{name}_proj.weight"] = (rows, 64)
        if family == "qwen2":
            layer[f"self_attn.{name}_proj.bias"] = (rows,)
        if family == "qwen3" and name != "v":
            layer[f"self_attn.{name}_norm.weight"] = (head,)
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    random = np.random.RandomState(0)  # the one generator whose stream numpy keeps stable
    tensors = [
        (n, random.normal("norm" in n, 0.15, s).astype(np.float32)) for n, s in shapes.items()
    ]
    for i in range(shards):
        name = f"model-{i + 1:05}-of-{shards:05}" if shards > 1 else "model"
        write_safetensors(folder / f"{name}.safetensors", dict(tensors[i::shards]))
