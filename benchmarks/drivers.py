"""Each in-process contender behind one protocol: a JSON line of requests in, one of answers out.

Run as `drivers.py NAME MODEL SETTINGS`, in an environment where that library is installed.
A request has llama-server's fields. An answer is [tokens generated, text].
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Run = Callable[[list[dict[str, Any]]], list[Any]]


def llamabind(path: str, settings: dict[str, Any]) -> Run:
    import llamabind as lb

    settings.setdefault("speculate", False)  # as in the programs that we are compared with
    llm = (lb.IsolatedEngine if settings.pop("isolated", False) else lb.Engine)(path, **settings)

    def start(request: dict[str, Any]) -> Any:
        options = {key: request.get(key) for key in ("temperature", "ignore_eos", "regex", "seed")}
        options |= {"max_tokens": request["n_predict"], "schema": request.get("json_schema")}
        is_text = isinstance(request["prompt"], str)
        return llm.generate(request["prompt"], parse_special=is_text, **options)

    return lambda requests: [
        (len(r.tokens), r.text) for r in [g.result() for g in list(map(start, requests))]
    ]


def llamabind_context(path: str, settings: dict[str, Any]) -> Run:
    """One step on an empty context, as llama-bench times it."""
    import llamabind as lb

    ctx = lb.Model(path).context(**settings)

    def step(request: dict[str, Any]) -> Any:
        ctx.memory.clear()
        ctx.decode(request["prompt"])
        return 0, ""

    return lambda requests: list(map(step, requests))


def llamabind_embedder(source: str, settings: dict[str, Any]) -> Run:
    """For this and the next, a request is a text and an answer its vector."""
    import llamabind as lb

    embedder = lb.Embedder(source, **settings)
    return lambda texts: embedder.embed(texts)


def onnxruntime(name: str, settings: dict[str, Any]) -> Run:
    import numpy as np
    import onnxruntime as ort
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = ort.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    session = ort.InferenceSession(hf_hub_download(name, settings["file"]), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts: list[Any]) -> Any:
        ids, rows = [e.ids for e in tokenizer.encode_batch(texts)], np.empty((len(texts), 384))
        order = sorted(range(len(ids)), key=lambda i: len(ids[i]))  # the least padding
        for start in range(0, len(order), settings["batch"]):
            batch = order[start : start + settings["batch"]]
            padded = np.array([ids[i] + [0] * (len(ids[batch[-1]]) - len(ids[i])) for i in batch])
            mask = (padded != 0).astype(np.int64)
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}
            rows[batch] = (session.run(None, inputs)[0] * mask[..., None].astype("f4")).sum(1)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    return embed


def llama_cpp_python(path: str, settings: dict[str, Any]) -> Run:
    import llama_cpp

    cache = settings.pop("cache", False)
    llm = llama_cpp.Llama(path, verbose=False, **settings)
    if cache:
        llm.set_cache(llama_cpp.LlamaRAMCache())

    def answer(request: dict[str, Any]) -> Any:
        count, temperature = request["n_predict"], request.get("temperature", 0.8)
        if request.get("ignore_eos") and not cache:
            # Its `logit_bias` is a Python callback over the whole vocabulary, which we do not pay for.
            prompt = request["prompt"]
            if isinstance(prompt, str):
                prompt = llm.tokenize(prompt.encode(), special=True)
            tokens = list(itertools.islice(llm.generate(prompt, temp=temperature), count))
            return len(tokens), llm.detokenize(tokens).decode(errors="replace")
        options = {"max_tokens": count, "temperature": temperature}
        if schema := request.get("json_schema"):
            options["grammar"] = llama_cpp.LlamaGrammar.from_json_schema(
                json.dumps(schema), verbose=False
            )
        result = llm.create_completion(request["prompt"], **options)
        # An ending is not counted, though it is a token's work.
        return max(1, result["usage"]["completion_tokens"]), result["choices"][0]["text"]

    return lambda requests: list(map(answer, requests))  # it takes one caller at a time


def xllamacpp(path: str, settings: dict[str, Any]) -> Run:
    import xllamacpp as x

    params = x.CommonParams()
    params.model.path, params.verbosity = path, -1
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings.pop("threads")
    for name, value in settings.items():
        setattr(params, name, value)
    server, pool = x.Server(params), ThreadPoolExecutor(32)

    def answer(request: dict[str, Any]) -> Any:
        result = server.handle_completions(request)
        return result["usage"]["completion_tokens"], result["choices"][0]["text"]

    return lambda requests: list(pool.map(answer, requests))


if __name__ == "__main__":
    run = globals()[sys.argv[1]](sys.argv[2], json.loads(sys.argv[3]))
    for line in sys.stdin:
        began = time.perf_counter()
        answers = run(json.loads(line))
        result = [time.perf_counter() - began, answers]
        print("RESULT", json.dumps(result, default=lambda array: array.tolist()), flush=True)
