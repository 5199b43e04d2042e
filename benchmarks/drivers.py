"""Each in-process contender behind one protocol: a JSON line of requests in, one of answers out.

Run as `drivers.py NAME MODEL SETTINGS`, in an environment where that library is installed.
A request has llama-server's fields. An answer is [tokens generated, text].
"""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Run = Callable[[list[dict[str, Any]]], list[Any]]


def llamabind(path: str, settings: dict[str, Any]) -> Run:
    import llamabind as lb

    llm = (lb.IsolatedEngine if settings.pop("isolated", False) else lb.Engine)(path, **settings)

    def start(request: dict[str, Any]) -> Any:
        options = {key: request.get(key) for key in ("temperature", "ignore_eos")}
        options |= {"max_tokens": request["n_predict"], "schema": request.get("json_schema")}
        is_text = isinstance(request["prompt"], str)
        return llm.generate(request["prompt"], parse_special=is_text, **options)

    return lambda requests: [
        (len(r.tokens), r.text) for r in [g.result() for g in list(map(start, requests))]
    ]


def llama_cpp_python(path: str, settings: dict[str, Any]) -> Run:
    import llama_cpp

    cache = settings.pop("cache", False)
    llm = llama_cpp.Llama(path, verbose=False, **settings)
    if cache:
        llm.set_cache(llama_cpp.LlamaRAMCache())

    def answer(request: dict[str, Any]) -> Any:
        options = {
            "max_tokens": request["n_predict"],
            "temperature": request.get("temperature", 0.8),
        }
        if request.get("ignore_eos"):
            options["logit_bias"] = {0: -1e9, 2: -1e9}  # SmolLM2's two endings
        if schema := request.get("json_schema"):
            options["grammar"] = llama_cpp.LlamaGrammar.from_json_schema(
                json.dumps(schema), verbose=False
            )
        result = llm.create_completion(request["prompt"], **options)
        return result["usage"]["completion_tokens"], result["choices"][0]["text"]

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
        print("RESULT", json.dumps([time.perf_counter() - began, answers]), flush=True)
