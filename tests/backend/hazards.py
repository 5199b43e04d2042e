"""Calls that would abort, throw or corrupt in llama.cpp. Run by test_hazards.py as a process."""

import json
import math
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

import llamabind as lb
from llamabind import samplers as s
from tests.support import SMOL, rewrite_gguf, tiny_path, vocab_path

YES = s.Grammar('root ::= "yes"')


def sample(*steps):
    with model.sampler(*steps) as sampler:
        ctx.decode([30])
        return [ctx.sample(sampler) for _ in range(8)]


def decode(tokens, context=None, **options):
    batch = lb.Batch()
    batch.add(tokens, **options)
    (context or ctx).decode(batch)


def vocab(name):
    return lb.Model(vocab_path(name), vocab_only=True)


def altered(source, metadata=None, tensors=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        return lb.Model(
            rewrite_gguf(source, Path(folder, "m.gguf"), metadata, tensors), mmap=False, **options
        )


def no_tokenizer():
    return altered(
        tiny_path("llama"), {"tokenizer.ggml.model": "no_vocab", "llama.vocab_size": 128}
    )


def small_vocabulary(tokens):
    keys = {"model": "llama", "tokens": tokens, "scores": None, "token_type": None}
    return altered(
        tiny_path("llama"), {f"tokenizer.ggml.{k}": v for k, v in keys.items()}, vocab_only=True
    )


def nan_weights():
    broken = altered(
        tiny_path("llama"), tensors={"output_norm.weight": np.full(256, np.nan, np.float32)}
    )
    list(broken.context().stream([1, 2], max_tokens=2))


def shift(name):
    context = lb.Model(tiny_path(name)).context()
    context.decode([1, 2, 3, 4])
    context.memory.remove(0, 1, 2, shift=True)


def ban_endings():
    return s.LogitBias({token: -math.inf for token in range(model.n_vocab) if model.is_eog(token)})


def broken_trigger():
    sampler = model.sampler(s.Grammar('root ::= "yes"', trigger_patterns=["no"]), s.Greedy())
    try:
        sampler.accept(model.tokenize("no"))
    finally:
        ctx.decode([30])
        ctx.sample(sampler)


def long_run_on_a_small_stack():
    falcon, counts = vocab("falcon"), []
    threading.stack_size(256 << 10)
    thread = threading.Thread(target=lambda: counts.append(len(falcon.tokenize("=" * 19_000))))
    thread.start()
    thread.join()
    threading.stack_size(0)
    assert counts[0] > 0
    assert model.tokenize("=" * 30_000)
    try:
        falcon.tokenize("=" * 30_000)
    finally:
        assert falcon.tokenize("==")


# What each must say, and the call.
CASES = {
    "token -5": ("from 0 to", lambda: ctx.decode([-5])),
    "token n_vocab": ("from 0 to 49151", lambda: ctx.decode([model.n_vocab])),
    "token 2**40": ("from 0 to", lambda: ctx.decode([2**40])),
    "float token": ("an integer", lambda: ctx.decode([1.5])),
    "text for tokens": ("a list of token ids", lambda: ctx.decode("hi")),
    "detokenize -5": ("from 0 to", lambda: model.detokenize([-5])),
    "detokenize n_vocab": ("from 0 to", lambda: model.detokenize([model.n_vocab])),
    "is_eog -1": ("from 0 to", lambda: model.is_eog(-1)),
    "no tokens": ("no tokens", lambda: ctx.decode([])),
    "empty batch": ("empty", lambda: ctx.decode(lb.Batch())),
    "empty prompt": ("empty", lambda: ctx.stream("")),
    "lone surrogate": ("surrogate", lambda: model.tokenize("a\ud800")),
    "huge text": ("64 MiB", lambda: model.tokenize("a" * (65 << 20))),
    "many special tokens": (
        "40,000",
        lambda: model.tokenize("<|im_end|>" * 10**6, parse_special=True),
    ),
    "long run": ("20000 characters", long_run_on_a_small_stack),
    "long word": ("without a break", lambda: vocab("falcon").tokenize("a1" * 200_000)),
    "no tokenizer": ("no tokenizer", lambda: no_tokenizer().tokenize("a")),
    "no tokenizer, detokenize": ("no tokenizer", lambda: no_tokenizer().detokenize([1])),
    "no tokenizer, grammar": ("tokenizer", lambda: no_tokenizer().sampler(YES, s.Greedy())),
    "no byte token": (
        "tokenize",
        lambda: small_vocabulary(["<unk>", "<s>", "</s>", "a"]).tokenize("z"),
    ),
    "duplicate token": ("twice", lambda: small_vocabulary(["<unk>", "<s>", "</s>", "a", "a"])),
    "vocab_only context": ("vocab_only", lambda: vocab("gpt-2").context()),
    "embedding model": (
        "an embedding model",
        lambda: altered(tiny_path("llama"), {"llama.attention.causal": False}).context(),
    ),
    "n_seq 0": ("n_seq", lambda: model.context(n_seq=0)),
    "n_seq 257": ("n_seq", lambda: model.context(n_seq=257)),
    "n_seq over n_batch": ("n_batch", lambda: model.context(n_seq=8, n_batch=4)),
    "n_batch 0": ("n_batch", lambda: model.context(n_batch=0)),
    "n_ctx too large": ("MiB", lambda: model.context(n_ctx=2**24)),
    "threads 0": ("threads", lambda: model.context(threads=0)),
    "kv_type": ("kv_type", lambda: model.context(kv_type="q2_k")),
    "quantized V": (
        "flash",
        lambda: model.context(n_ctx=256, kv_type="q8_0", flash_attention=False),
    ),
    "sequence id": ("n_seq is 2", lambda: decode([1], seq=2)),
    "learned positions": (
        "of 256",
        lambda: lb.Model(tiny_path("gpt2")).context(n_ctx=512).decode([1] * 300),
    ),
    "logits first": ("no logits", lambda: ctx.logits()),
    "sample first": ("no logits", lambda: ctx.sample(model.sampler(s.Greedy()))),
    "logits not asked for": ("no logits", lambda: (decode([1], logits="none"), ctx.logits())),
    "logits index": ("index", lambda: (decode([1]), ctx.logits(1))),
    "NaN weights": ("no usable logits", nan_weights),
    "empty chain": ("must pick", lambda: sample()),
    "chain picks nothing": ("must pick", lambda: sample(s.TopK(5))),
    "foreign sampler": (
        "another model",
        lambda: ctx.sample(lb.Model(tiny_path("llama")).sampler(s.Greedy())),
    ),
    "bad grammar": ("expecting", lambda: sample(s.Grammar("root ::= ("), s.Greedy())),
    "empty grammar": ("empty", lambda: sample(s.Grammar(""), s.Greedy())),
    "grammar with NUL": ("NUL", lambda: sample(s.Grammar('root ::= "a"\0'), s.Greedy())),
    "grammar without root": ("root", lambda: sample(s.Grammar('a ::= "a"'), s.Greedy())),
    "left recursion": ("recursion", lambda: sample(s.Grammar('root ::= root "a"'), s.Greedy())),
    "top-k before grammar": ("Put Grammar before", lambda: sample(s.TopK(1), YES, s.Dist())),
    "end banned": (
        "ruled out every",
        lambda: sample(ban_endings(), YES, s.Mirostat()),
    ),
    "early end": ("does not allow", lambda: model.sampler(YES, s.Greedy()).accept([2])),
    "disallowed token": ("does not allow", lambda: model.sampler(YES, s.Greedy()).accept([30])),
    "bad trigger": (
        "Grammar",
        lambda: sample(s.Grammar('root ::= "a"', trigger_patterns=["("]), s.Greedy()),
    ),
    "trigger breaks grammar": ("grammar", broken_trigger),
    "NaN temperature": ("Temperature", lambda: sample(s.Temperature(math.nan), s.Dist())),
    "NaN from a function": ("NaN", lambda: sample(lambda t, logits: logits * math.nan, s.Dist())),
    "short row from a function": (
        "49152 logits",
        lambda: sample(lambda t, logits: logits[:5], s.Dist()),
    ),
    "repeat 0": ("repeat", lambda: sample(s.Penalties(0), s.Dist())),
    "last_n -1": ("last_n", lambda: sample(s.Penalties(last_n=-1), s.Dist())),
    "huge last_n": ("last_n", lambda: sample(s.Dry(last_n=2**31 - 1), s.Dist())),
    "bias id": ("from 0 to", lambda: sample(s.LogitBias({model.n_vocab: 1}), s.Dist())),
    "remove sequence": ("n_seq is 2", lambda: ctx.memory.remove(300)),
    "copy sequence": ("n_seq is 2", lambda: ctx.memory.copy(0, -1)),
    "shift M-RoPE": ("shifted", lambda: shift("qwen2vl")),
    "shift recurrent": ("shifted", lambda: shift("mamba")),
}

if __name__ == "__main__":
    model = lb.Model(f"{SMOL}:Q8_0", device="cpu")
    ctx = model.context(n_ctx=256, n_seq=2)
    for name, (_, call) in CASES.items():
        ctx.memory.clear()
        try:
            call()
            outcome = [False, "no error"]
        except Exception as error:
            outcome = [isinstance(error, lb.Error), repr(error)]
        ctx.memory.clear()
        json.dump(
            [name, *outcome, "".join(ctx.stream("The capital of France is", max_tokens=1))],
            sys.stdout,
        )
        print(flush=True)
