"""`Engine` beside its peers. Usage: python -m benchmarks.engine [MODEL [WORKLOAD...]]

PEERS is a regular expression for the names of the peers to run, and ROUNDS how often.
"""

import itertools
import json
import os
import random
import re
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import texts
from benchmarks.contenders import Answers, Contender, Library, llama_server
from benchmarks.harness import SMALL, THREADS, compare, gguf, llama_bench
from benchmarks.texts import ask, turn, words

Requests = list[dict[str, Any]]
Field = dict[str, Callable[[], Contender]]
N_CTX = 8192
T = TypeVar("T")


def field(
    model: Path, *, slots: tuple[int, ...] = (), n_ctx: int = N_CTX, cache: bool = False
) -> Field:
    """Everyone at their defaults but for the context's size, and then at other settings."""
    python = partial(Library, "llama_cpp_python", model, n_ctx=n_ctx)
    xllamacpp = partial(Library, "xllamacpp", model, n_ctx=n_ctx, threads=THREADS)
    tuned = {"n_threads": THREADS, "flash_attn": True, "cache": cache}
    contenders: Field = {
        "llamabind": partial(Library, "llamabind", model, n_ctx=n_ctx),
        "llama-server": partial(llama_server, model, "-c", n_ctx),
        "llama-cpp-python": python,
        "llama-cpp-python, tuned": partial(python, **tuned),
        "xllamacpp": xllamacpp,
    }
    for n in slots:
        contenders[f"llama-server, {n} slots"] = partial(
            llama_server, model, "-c", n_ctx, "-np", n, "-kvu"
        )
        contenders[f"xllamacpp, {n} slots"] = partial(xllamacpp, n_parallel=n, kv_unified=True)
    return contenders


def entered(contenders: dict[str, T]) -> dict[str, T]:
    wanted = re.compile(f"llamabind.*|{os.environ.get('PEERS', '.*')}")
    return {name: start for name, start in contenders.items() if wanted.fullmatch(name)}


def exactly(requests: Requests, answers: Answers) -> bool:
    return [n for n, _ in answers] == [request["n_predict"] for request in requests]


def race(
    title: str,
    contenders: Field,
    make: Callable[[int], Requests],
    *,
    same_work: Callable[[Requests, Answers], bool] = exactly,
    before: Callable[[int], list[Requests]] = lambda round_: [],
    others: dict[str, Callable[[], float]] | None = None,
) -> None:
    """`make` gives a round's requests, and `before` what to run first without timing it."""

    def one_round(name: str, contender: Contender, rounds: Any) -> float:
        round_ = next(rounds)
        for requests in before(round_):
            contender.run(requests)
        seconds, answers = contender.run(requests := make(round_))
        if not same_work(requests, answers):
            raise AssertionError(f"{name} did other work: {answers}")
        return seconds

    with ExitStack() as stack:
        running = {
            name: stack.enter_context(start()) for name, start in entered(contenders).items()
        }
        rounds = {
            name: partial(one_round, name, c, itertools.count()) for name, c in running.items()
        }
        compare(title, {**rounds, **(others or {})})


def write(prompt: str, tokens: int, **options: Any) -> dict[str, Any]:
    return {"prompt": prompt, "n_predict": tokens, "ignore_eos": True, **options}


def request(length: int, tokens: int, *seed: int) -> dict[str, Any]:
    """A prompt of token ids, which any vocabulary has."""
    prompt = random.Random(str(seed)).choices(range(1000, 4000), k=length)
    return {"prompt": prompt, "n_predict": tokens, "ignore_eos": True}


def one(model: Path) -> None:
    bench = {"llama-bench": partial(llama_bench, model, generate=128)}
    race("One stream, 128 tokens", field(model), lambda _: [write("Once", 128)], others=bench)


def deep(model: Path) -> None:
    prompt, contenders = " ".join([texts.PASSAGE] * 7), field(model)
    without = partial(Library, "llamabind", model, n_ctx=N_CTX, flash_attention=False)
    contenders["llamabind, flash_attention=False"] = without
    race("One stream, 64 tokens, about 2,048 deep", contenders, lambda _: [write(prompt, 64)])


def speculating(model: Path) -> Field:
    contenders: Field = {
        "llamabind, ngram": partial(Library, "llamabind", model, n_ctx=N_CTX, speculate="ngram")
    }
    contenders |= {
        name: start for name, start in field(model).items() if name in ("llamabind", "llama-server")
    }
    for kind in ("ngram-simple", "ngram-map-k"):
        contenders[f"llama-server, {kind}"] = partial(
            llama_server, model, "-c", N_CTX, "--spec-type", kind
        )
    if "135M" not in model.name:
        draft = str(gguf(f"{SMALL}:Q4_0"))
        contenders["llamabind, draft model"] = partial(
            Library, "llamabind", model, n_ctx=N_CTX, speculate=draft
        )
    return contenders


def rewrite(model: Path) -> None:
    # These models are too small to edit on request, so the prompt starts the copy for them.
    edited = texts.PASSAGE[:40].replace("Skerry", "Raven")
    prompt = (
        ask(f"Copy this text, but change Skerry Point to Raven Point.\n\n{texts.PASSAGE}")
        + edited.rpartition(" ")[0]
    )

    def copies(requests: Requests, answers: Answers) -> bool:
        return (
            exactly(requests, answers)
            and SequenceMatcher(None, answers[0][1].split(), texts.PASSAGE.split()).ratio() > 0.8
        )

    race(
        "Rewrite a 300-token text",
        speculating(model),
        lambda _: [write(prompt, 280, temperature=0)],
        same_work=copies,
    )


def prose(model: Path) -> None:
    race(
        "Free prose, 128 tokens",
        speculating(model),
        lambda _: [write(ask("Tell me a story about the sea."), 128)],
    )


def footprint(model: Path) -> None:
    contenders = {
        name: start for name, start in entered(field(model)).items() if "tuned" not in name
    }

    def started(start: Callable[[], Contender]) -> float:
        began = time.perf_counter()
        with start() as contender:
            contender.run([write("Once", 1)])
            return time.perf_counter() - began

    def peak(start: Callable[[], Contender]) -> float:
        with start() as contender:
            contender.run([write(texts.PASSAGE, 4)])
            return float(contender.peak_mib())

    compare(
        "Process start to first token",
        {name: partial(started, s) for name, s in contenders.items()},
    )
    compare("Peak memory", {name: partial(peak, s) for name, s in contenders.items()}, "MiB")


def many(model: Path) -> None:
    def make(round_: int) -> Requests:
        return [write(words(12, round_, i), 32) for i in range(32)]

    race("32 at once, 32 tokens each", field(model, slots=(16, 32)), make)


def prefix(model: Path) -> None:
    def make(round_: int) -> Requests:
        return [write(f"{words(400, round_)}. {words(12, round_, i)}", 32) for i in range(32)]

    race("32 behind a cold 400-word prefix", field(model, slots=(8,)), make)


def chats(model: Path) -> None:
    def prompt(round_: int, chat: int, turns: int) -> str:
        history = turn("system", words(40, round_, chat))
        for i in range(turns - 1):
            history += turn("user", words(10, chat, i)) + turn("assistant", words(10, i))
        return ask(words(10, chat, turns - 1), history)

    def before(round_: int) -> list[Requests]:
        return [[write(prompt(round_, chat, turns), 1)] for turns in (1, 2, 3) for chat in range(8)]

    contenders = field(model, slots=(8,), cache=True)
    title = "Eight chats taking turns, the fourth turn's first token"
    race(title, contenders, lambda round_: [write(prompt(round_, 0, 4), 1)], before=before)


def extract(model: Path) -> None:
    def make(round_: int) -> Requests:
        question = f"{round_}. Give the name, age, job, city and email as JSON. {texts.PERSON}"
        return [
            {
                "prompt": ask(question),
                "n_predict": 200,
                "temperature": 0,
                "json_schema": texts.SCHEMA,
            }
        ]

    def valid(requests: Requests, answers: Answers) -> bool:
        return list(json.loads(answers[0][1])) == texts.SCHEMA["required"]

    race("Five fields of JSON", field(model), make, same_work=valid)


WORKLOADS = [one, deep, many, prefix, chats, extract, rewrite, prose, footprint]

if __name__ == "__main__":
    source = sys.argv[1] if sys.argv[1:] else f"{SMALL}:Q8_0"
    print(f"\n# {source}")
    for workload in WORKLOADS:
        if workload.__name__ in sys.argv[2:] or not sys.argv[2:]:
            workload(gguf(source))
