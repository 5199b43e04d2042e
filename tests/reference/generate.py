"""Make the figures in this folder, from transformers and upstream's converter: `make reference`."""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

HERE = Path(__file__).parent
UPSTREAM = HERE.parents[1] / "vendor" / "llama.cpp"
sys.path[:0] = [str(HERE.parents[1]), str(UPSTREAM / "gguf-py")]

import gguf  # noqa: E402

from tests import checkpoints  # noqa: E402
from tests.embed import texts  # noqa: E402
from tests.embed import variants as encoder_variants  # noqa: E402

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Zoë's café serves 3 kinds of"]
PASSAGES = [
    "Berlin has a population of about 3.5 million people.",
    "Zoë's CAFÉ serves naïve 寿司, doesn't it?!",
    "The museum is closed on Mondays. " * 20,
    "word",
    "",
]
CHATS = [
    [("user", "Name a fruit.")],
    [
        ("system", "Be brief."),
        ("user", " Zoë\n\n測試 "),
        ("assistant", "Yes?"),
        ("user", "a < b | c"),
    ],
    [("user", "Count."), ("assistant", "One, two,")],
]


def logprobs(model, tokens):
    """Of each token after the first."""
    rows = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return [round(rows[i, token].item(), 5) for i, token in enumerate(tokens[1:])]


def generation():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    for prompt in PROMPTS:
        ids = tokenizer(prompt).input_ids
        tokens = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=24)[0].tolist()
        text = tokenizer.decode(tokens[len(ids) :], skip_special_tokens=True)
        yield {
            "prompt": prompt,
            "n_prompt": len(ids),
            "tokens": tokens,
            "text": text,
            "logprobs": logprobs(model, tokens),
        }


def chats():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for turns in CHATS:
        messages = [{"role": role, "content": content} for role, content in turns]
        continued = turns[-1][0] == "assistant"
        tokens = tokenizer.apply_chat_template(
            messages, add_generation_prompt=not continued, continue_final_message=continued
        )
        yield {"messages": messages, "tokens": tokens["input_ids"]}


def embeddings():
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    for text in PASSAGES:
        yield {"text": text, "vector": [round(value, 4) for value in model.encode(text).tolist()]}


def long_embeddings():
    """Texts that sentence-transformers cuts at the checkpoint's max_seq_length."""
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    for vector in model.encode(texts.LONG):
        yield texts.projected(vector).round(4).tolist()


def rankings():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForSequenceClassification.from_pretrained(name),
    )
    for text in PASSAGES:
        logit = model(**tokenizer([query], [text], return_tensors="pt")).logits.item()
        yield {"query": query, "text": text, "logit": round(logit, 4)}


def encoders():
    """The mean state of the texts of tests/embed/texts.py, in 48 random directions to stay small."""
    for name in texts.ENCODERS:
        tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
        for text in texts.SCRIPTS:
            inputs = tokenizer(text, return_tensors="pt")
            vector = texts.projected(model(**inputs)[0][0].mean(0).numpy())
            tokens = inputs.input_ids[0].tolist()
            yield {
                "model": name,
                "tokens": tokens,
                "vector": [round(v, 4) for v in vector.tolist()],
            }


def classes():
    for name in texts.CLASSIFIERS:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForSequenceClassification.from_pretrained(name)
        for item in texts.TO_CLASSIFY:
            columns = [[item]] if isinstance(item, str) else [[text] for text in item]
            logits = model(**tokenizer(*columns, truncation=True, return_tensors="pt")).logits[0]
            yield {"model": name, "logits": [round(value, 4) for value in logits.tolist()]}


def variants():
    """The first values of each vector, and the scores, for the checkpoints of tests/embed/variants.py."""
    given = encoder_variants.TEXTS
    for name, (family, changes) in encoder_variants.EMBEDDERS.items():
        with tempfile.TemporaryDirectory() as folder:
            encoder_variants.make(Path(folder), family, changes)
            model = SentenceTransformer(folder, device="cpu")
            for prompt_name in [None, *(model.prompts if any(model.prompts.values()) else ())]:
                starts = model.encode(given, prompt_name=prompt_name, batch_size=1)[:, :6]
                rounded = starts.astype(float).round(4).tolist()
                yield {"embedder": name, "prompt_name": prompt_name, "starts": rounded}
    pairs = [(encoder_variants.QUERY, text) for text in given]
    for name, changes in encoder_variants.RERANKERS.items():
        with tempfile.TemporaryDirectory() as folder:
            encoder_variants.make(Path(folder), "bert", changes, has_head=True)
            model = CrossEncoder(folder, device="cpu")
            scores = model.predict(pairs)
            logits = model.predict(pairs, activation_fn=torch.nn.Identity())
            yield {
                "reranker": name,
                "scores": scores.astype(float).round(4).tolist(),
                "logits": logits.astype(float).round(4).tolist(),
            }


def families():
    for family in checkpoints.FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            checkpoints.make(Path(folder), family)
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            tokens = [(i * i * 7 + 3) % 260 for i in range(48)]
            tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
            ids = [tokenizer.encode(text).ids for text in checkpoints.TEXTS]
            yield {
                "family": family,
                "ids": ids,
                "tokens": tokens,
                "logprobs": logprobs(model, tokens),
            }


def converted():
    """A digest of the tensors, and one of the vocabulary, that upstream's converter writes."""
    for kind in ("f16", "bf16"):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, UPSTREAM / "convert_hf_to_gguf.py", snapshot_download(SMOL)]
            subprocess.run(
                [*command, "--outtype", kind, "--outfile", f"{folder}/m.gguf"],
                check=True,
                capture_output=True,
            )
            reader = gguf.GGUFReader(f"{folder}/m.gguf")
            tensors = hashlib.sha256()
            for tensor in sorted(reader.tensors, key=lambda tensor: tensor.name):
                tensors.update(
                    f"{tensor.name} {tensor.tensor_type.name} {tensor.shape.tolist()}".encode()
                )
                tensors.update(tensor.data.tobytes())
            keys = ("tokens", "token_type", "merges", "pre", "bos_token_id", "eos_token_id")
            vocabulary = [reader.fields[f"tokenizer.ggml.{key}"].contents() for key in keys]
            digest = hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()
            yield {"type": kind, "tensors": tensors.hexdigest(), "keys": keys, "vocabulary": digest}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    of_encoders = embeddings, long_embeddings, rankings, encoders, classes, variants
    for make in (generation, chats, *of_encoders, families, converted):
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            rows = ",\n".join(json.dumps(row) for row in make())
            (HERE / f"{make.__name__}.json").write_text(f"[\n{rows}\n]\n")
