"""What a user sees in an interpreter, with no manual at hand."""

import dataclasses
import inspect
import re

import llamabind as lb
from llamabind.samplers import Greedy, TopK
from tests import public_api
from tests.support import run_python


def test_every_public_call_names_each_of_its_options():
    missing = []
    for name, thing, _ in public_api.things():
        about = inspect.getdoc(thing) or ""
        if not about:
            missing.append(name)
        elif not dataclasses.is_dataclass(thing):
            for parameter in public_api.parameters(thing) or ():
                if not re.search(rf"`{parameter.name}[`=]|^ +{parameter.name}:", about, re.M):
                    missing.append(f"{name}({parameter.name})")
    assert missing == []


def test_it_works_without_docstrings():
    assert run_python("print(lb.IsolatedEngine.chat.__doc__)", env={"PYTHONOPTIMIZE": 2}) == "None"


def test_reprs(tiny):
    ctx, llm = tiny.context(n_seq=2), lb.Engine(tiny, max_parallel=3)
    ctx.decode([1, 2, 3])
    finished, cancelled = llm.generate([1], max_tokens=2), llm.generate([1], timeout=0)
    finished.result()
    assert cancelled.done
    handles = [tiny, ctx, tiny.sampler(TopK(5), Greedy()), llm]
    assert list(map(repr, [*handles, finished, cancelled])) == [
        "<Model llama-dense.gguf on cpu>",
        "<Context n_ctx=256, n_seq=2, holding 3 tokens>",
        "<Sampler TopK, Greedy>",
        "<Engine llama-dense.gguf, n_ctx=256, max_parallel=3>",
        "<Generation length, 2 tokens>",
        "<Generation DeadlineError, 0 tokens>",
    ]
    tiny.close()
    assert all(repr(handle).endswith(", closed>") for handle in handles)
