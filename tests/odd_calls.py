"""Call everything public with wrong types, extremes and odd text. Run by test_robustness.py."""

import asyncio
import dataclasses
import inspect
import math
import os
import sys
from collections.abc import Generator
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import llamabind as lb
import tests.conftest  # noqa: F401 - seeds hypothesis
from llamabind import samplers
from tests import checkpoints, public_api

ODD = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        2**31,
        2**64,
        10**5000,
        -0.0,
        1e-300,
        1e300,
        math.nan,
        math.inf,
        1j,
    ),
    *("", " ", "\0", "\ud800", "a" * 5000, "<|end|>{{", "é/..", b"", b"\xff", Path("absent")),
    *(
        [],
        [None],
        [[]],
        [-1],
        [2**64],
        [math.nan],
        [""],
        ["\ud800"],
        [{}],
        (1, "a"),
        {1},
        range(3),
        object(),
        int,
        len,
    ),
    *(
        {},
        {None: None},
        {1: math.nan},
        {"a": []},
        {"type": []},
        {"$ref": "#"},
        [{"role": [], "content": {}}],
    ),
    *(
        np.int64(1),
        np.float32(0.5),
        np.array(1),
        np.zeros(2),
        np.zeros((2, 2), int),
        np.array(["a", "b"]),
    ),
]


def main(folder):
    os.chdir(folder)  # odd text is also a relative path
    checkpoints.make(Path("source"))
    path = lb.convert("source", "m.gguf")
    model = lb.Model(path)
    ctx, greedy = model.context(n_seq=2, threads=1), model.sampler(samplers.Greedy())
    llm = lb.Engine(
        model, threads=1, chat_template="{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    owners = {
        "lb.Model": model,
        "lb.Context": ctx,
        "Context.memory": ctx.memory,
        "lb.Sampler": greedy,
        "lb.Batch": lb.Batch(),
        "lb.Engine": llm,
        "lb.Embedder": lb.Embedder(model, pooling="mean", threads=1),
        "lb.Classifier": lb.Classifier("cross-encoder/ms-marco-MiniLM-L6-v2", threads=1),
        "lb.Reranker": lb.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2", threads=1),
    }
    usual = {
        "source": path,
        "model_or_source": path,
        "path": "out",
        "sampler": greedy,
        "kind": "yarn",
        "biases": {},
    }
    usual |= dict.fromkeys(
        [
            "text",
            "texts",
            "prompt",
            "text_or_tokens",
            "messages",
            "query",
            "documents",
        ],
        "Hi",
    )
    usual |= {
        "inputs": ["Hi"],
        "replies": ["Hi"],
        "tokens": [1],
        "tokens_or_batch": [1],
        "gbnf": 'root ::= "a"',
        "function": lambda *_: None,
    }
    calls = []
    for name, thing, member in public_api.things():
        owner, _, method = name.rpartition(".")
        listed = [p for p in public_api.parameters(thing) or () if p.kind != p.VAR_KEYWORD]
        plain_value = (
            dataclasses.is_dataclass(thing) and owner != "samplers" and thing is not lb.RopeScaling
        )
        if (
            listed
            and not plain_value
            and name != "lb.IsolatedEngine"
            and owner != "server"
            and (not member or owner in owners)
        ):
            calls += [
                (name, getattr(owners[owner], method) if member else thing, listed, p)
                for p in listed
            ]

    def attempt(name, function, listed, parameter, value):
        arguments = {
            p.name: usual.get(p.name, 1)
            for p in listed
            if p.default is p.empty and p.kind != p.VAR_POSITIONAL
        }
        arguments |= {"max_tokens": 2} if any(p.name == "max_tokens" for p in listed) else {}
        arguments |= {"source": 0} if name == "Context.memory.copy" else {}
        ctx.memory.clear()
        ctx.decode([1, 2])
        try:
            starred = parameter.kind == inspect.Parameter.VAR_POSITIONAL
            result = function(value) if starred else function(**arguments | {parameter.name: value})
            if isinstance(result, samplers.Step):
                ctx.sample(model.sampler(result, samplers.Dist()))
            elif isinstance(result, lb.Generation | Generator):
                next(result, None)
            elif inspect.iscoroutine(result):
                asyncio.run(result)
            elif name == "lb.Engine.map":
                next(iter(result), None)
        except lb.Error:
            pass
        except Exception as error:
            if not (
                callable(value) and isinstance(error, TypeError)
            ):  # the caller's own function raised
                print(name, parameter.name, type(value).__name__, repr(error)[:150], flush=True)

    for call in calls:
        for value in ODD:
            attempt(*call, value)

    @settings(max_examples=500)
    @given(
        st.sampled_from(calls),
        st.text() | st.floats() | st.lists(st.integers() | st.text(), max_size=3),
    )
    def random_values(call, value):
        if call[3].name not in (
            "path",
            "source",
            "model_or_source",
            "projector",
            "speculate",
            "rpc",
        ):
            attempt(*call, value)

    random_values()
    print("called", len(calls))


if __name__ == "__main__":
    main(sys.argv[1])
