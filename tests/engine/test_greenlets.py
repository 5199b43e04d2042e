"""Under gevent's monkey patching. Each test has a process of its own, since the patching is for good."""

import subprocess
import sys
import textwrap

import pytest

from tests.support import tiny_path

pytestmark = pytest.mark.posix

PATCH = "from gevent import monkey; monkey.patch_all()\n"
# Every module is imported and the library is in use, as after gunicorn's --preload.
IMPORT = """\
import sys, llamabind as lb
lb.Engine, lb.IsolatedEngine, lb.Embedder
model = lb.Model(sys.argv[1])
model.tokenize("Hi")
"""
HELPERS = """\
import gevent, pytest

def turns_during(work):
    turns = []
    def count():
        while True:
            gevent.sleep(1e-4)
            turns.append(1)
    other = gevent.spawn(count)
    gevent.sleep(0)
    gevent.spawn(work).get()
    other.kill()
    return len(turns)
"""


@pytest.fixture(params=[PATCH + IMPORT, IMPORT + PATCH], ids=["patched first", "imported first"])
def run(request):
    def run(code, *arguments):
        program = request.param + HELPERS + textwrap.dedent(code)
        command = [sys.executable, "-W", "ignore", "-c", program, tiny_path("llama"), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr

    return run


def test_engines_stream_and_obey_a_timeout(run):
    run("""
        endless = {"ignore_eos": True, "temperature": 0}
        texts = set()
        for kind in (lb.Engine, lb.IsolatedEngine):
            with kind(sys.argv[1], threads=1, speculate=False) as llm:
                generation = llm.generate("Once", **endless)
                next(generation)
                assert not generation.done
                assert turns_during(generation.result)
                texts.add(generation.result().text)

                generation = llm.generate("Today", **endless)
                with pytest.raises(gevent.Timeout), gevent.Timeout(0):
                    generation.result()
                with pytest.raises(lb.CancelledError):
                    generation.result()
                assert llm.generate("Hi", max_tokens=1).result().tokens
        assert len(texts) == 1

        with lb.IsolatedEngine(sys.argv[1], threads=1) as llm:
            import os
            generation = llm.generate("Once", **endless)
            next(generation)
            os.kill(llm.pid, 9)
            with pytest.raises(lb.WorkerCrashedError, match="SIGKILL"):
                generation.result()
            assert llm.generate("Hi", max_tokens=1).result().tokens
    """)


def test_errors_and_sampler_functions_reach_their_greenlet(run):
    run("""
        from llamabind.samplers import Grammar, Greedy

        def refused(rule):
            with pytest.raises(lb.InvalidInputError, match=rule):
                model.sampler(Grammar(f"root ::= {rule}"), Greedy())
            assert lb.devices() and model.detokenize(model.tokenize("Hi"))

        gevent.joinall([gevent.spawn(refused, f"missing-{i}") for i in range(20)], raise_error=True)

        def step(tokens, logits):
            assert gevent.get_hub() is hub
            gevent.sleep(0.001)
            with pytest.raises(lb.BusyError):
                llm.generate("Hi").result()
            logits[7] = 1e9

        hub, template = gevent.get_hub(), "{{ messages[0].content }}"
        with lb.Engine(model, threads=1, chat_template=template) as llm:
            assert llm.generate("Hi", sampler=[step, Greedy()], max_tokens=2).result().tokens == (7, 7)
            with pytest.raises(ZeroDivisionError):
                llm.generate("Hi", sampler=[lambda *_: 1 / 0, Greedy()]).result()
            prompts = ["word " * n for n in range(1, 20)]
            chats = [gevent.spawn(llm.chat_tokens, prompt) for prompt in prompts]
            assert [chat.get() for chat in chats] == [llm.tokenize(prompt) for prompt in prompts]
    """)


def test_other_greenlets_run_during_loading_and_embedding(run, quick):
    run(
        """
        assert turns_during(lambda: lb.Model(sys.argv[2]).close())
        with lb.Embedder("sentence-transformers/all-MiniLM-L6-v2", threads=1) as embedder:
            embedder.embed("Hi")
            assert turns_during(lambda: embedder.embed("word " * 200))

        with model.context(threads=1) as context:
            with pytest.raises(gevent.Timeout), gevent.Timeout(0):
                context.decode([5] * 200)
            context.decode([5])

        # The model's lock may be older than the patching.
        contexts = [gevent.spawn(model.context, threads=1) for _ in range(3)]
        gevent.joinall(contexts, raise_error=True)
        """,
        quick.path,
    )


def test_a_timeout_frees_the_context_that_was_being_made(run):
    run("""
        from types import SimpleNamespace
        from gevent.monkey import get_original
        from llamabind.capi._library import lib

        call, made, freed = lib.lb_context_new, [], []
        new, raw, loop, me = call._function, call._raw, gevent.get_hub().loop, gevent.getcurrent()
        thrown = get_original("queue", "SimpleQueue")()

        def interrupted(*arguments):
            loop.run_callback_threadsafe(lambda: (me.throw(gevent.Timeout()), thrown.put(None)))
            thrown.get()
            made.append(new(*arguments))
            return made[0]

        call._function = interrupted
        call._raw = SimpleNamespace(
            lb_error=raw.lb_error,
            lb_error_status=raw.lb_error_status,
            lb_context_free=lambda context: (freed.append(context), raw.lb_context_free(context)),
        )
        with pytest.raises(gevent.Timeout):
            model.context(threads=1)
        assert made[0] and freed == made
    """)
