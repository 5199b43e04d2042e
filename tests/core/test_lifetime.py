import copy
import gc
import inspect
import threading

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import llamabind as lb
from llamabind.samplers import Greedy
from tests.support import ROOT, run_python, tiny_path


def assert_refuses_everything(handle):
    names = [name for name in dir(handle) if name[0] != "_" and name not in ("close", "closed")]
    assert names
    for name in names:
        with pytest.raises(lb.ClosedError):
            member = getattr(handle, name)
            required = [
                p for p in inspect.signature(member).parameters.values() if p.default is p.empty
            ]
            member(*[0 for p in required if p.kind == p.POSITIONAL_OR_KEYWORD])


def test_closed_objects_refuse_everything(tiny):
    ctx, sampler = tiny.context(), tiny.sampler(Greedy())
    memory = ctx.memory
    tiny.close()
    for handle in (tiny, ctx, sampler, memory):
        assert_refuses_everything(handle)


def test_handles_cannot_be_copied(tiny):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(tiny)


def test_a_context_keeps_its_model_alive():
    ctx = lb.Model(tiny_path("llama")).context()
    gc.collect()
    ctx.decode([1])
    assert len(ctx.logits()) == 128


def test_closing_mid_stream(quick):
    ctx = quick.context(n_ctx=256)
    stream = ctx.stream("One, two,")
    next(stream)
    ctx.close()
    with pytest.raises(lb.ClosedError):
        next(stream)


def test_a_second_thread_is_refused(tiny):
    errors = []

    def intrude():
        try:
            ctx.decode([1])
        except lb.BusyError as error:
            errors.append(error)

    def step(tokens, logits):
        thread = threading.Thread(target=intrude)
        thread.start()
        thread.join()

    with tiny.context() as ctx:
        ctx.decode([1])
        ctx.sample(tiny.sampler(step, Greedy()))
        assert (len(errors), ctx.memory.tokens()) == (1, [1])


@pytest.mark.linux
def test_closing_from_inside_a_sampler_step():
    run_python(
        """
        model = lb.Model(sys.argv[1])
        ctx = model.context()
        ctx.decode([1])
        assert ctx.sample(model.sampler(lambda *_: model.close(), lb.samplers.Greedy())) >= 0
        assert ctx.closed and sys.argv[1] not in open("/proc/self/maps").read()
    """,
        tiny_path("llama"),
    )


@pytest.mark.parametrize("target", ["ctx", "model"])
def test_closing_from_another_thread_stops_the_work(quick, target):
    assert "is closed" in run_python(
        """
        model = lb.Model(sys.argv[1])
        ctx = model.context(n_ctx=8192)
        threading.Timer(0.2, globals()[sys.argv[2]].close).start()
        try:
            ctx.decode([500] * 8000)
        except lb.ClosedError as error:
            print(error)
    """,
        quick.path,
        target,
    )


@pytest.mark.posix
def test_ctrl_c_during_a_long_prompt(quick):
    assert (
        run_python(
            """
        ctx = lb.Model(sys.argv[1]).context(n_ctx=8192, n_batch=8192)
        list(ctx.stream("The capital of", max_tokens=0))
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            ctx.decode([500] * 8000)
        except KeyboardInterrupt:
            print(len(ctx.memory.tokens()), *ctx.stream(" France is", max_tokens=1))
    """,
            quick.path,
        )
        == "3  Paris"
    )


def test_exit_with_everything_open(quick):
    assert (
        run_python(
            """
        import contextlib
        model = lb.Model(sys.argv[1])
        stream = model.context(n_ctx=256).stream("One, two,", sampler=model.sampler(lb.samplers.Dist()))
        next(stream)
        cycle = [model, stream]
        cycle.append(cycle)

        def work(ctx):
            with contextlib.suppress(lb.ClosedError):
                ctx.decode([500] * 8000)

        threading.Thread(target=work, args=[model.context()], daemon=True).start()
        time.sleep(0.2)
        print("bye")
    """,
            quick.path,
        )
        == "bye"
    )


@pytest.mark.posix
def test_fork(quick):
    assert run_python(
        """
        model = lb.Model(sys.argv[1], device="cpu")
        ctx = model.context(n_ctx=256, threads=2)
        list(ctx.stream("The capital of", max_tokens=0))
        if not os.fork():
            try:
                ctx.decode([1])
            except lb.ForkError:
                ctx.close()
                print(*model.context(n_ctx=256).stream("The capital of France is", max_tokens=1))
                model.close()
            sys.exit()
        assert os.wait()[1] == 0
        print(*ctx.stream(" France is", max_tokens=1))
    """,
        quick.path,
        env={"PYTHONWARNINGS": "ignore"},
    ).split() == ["Paris", "Paris"]


@pytest.mark.linux
@pytest.mark.alone  # on busy cores more threads overlap, and glibc keeps a stack for each
def test_cycles_leave_memory_threads_and_files_flat():
    run_python(
        """
        import ctypes

        def cycle(close):
            model = lb.Model(sys.argv[1], mmap=False)
            ctx = model.context(threads=2)
            list(ctx.stream([1] * 20, sampler=model.sampler(lambda *_: None, lb.samplers.Dist()), max_tokens=1))
            if close:
                model.close()

        def usage():
            time.sleep(0.5)  # a thread is listed for a moment after its work is done
            # glibc keeps freed memory, and can trim all of it only from its main arena.
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages * 4096, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

        for i in range(20):
            cycle(i % 2)
        before = usage()
        for i in range(200):
            cycle(i % 2)
        after = usage()
        assert after[0] - before[0] < 4 << 20 and after[1:] == before[1:], (before, after)
    """,
        tiny_path("llama"),
        env={"MALLOC_ARENA_MAX": 1},
    )


class Lifetimes(RuleBasedStateMachine):
    """Each entry is [handle, its model's state, its own state]; a state is a one-item list."""

    def __init__(self):
        super().__init__()
        self.entries = []

    def pick(self, n):
        return self.entries[n % len(self.entries)]

    @rule()
    def load(self):
        state = [True]
        self.entries.append((lb.Model(tiny_path("llama")), state, state))

    @precondition(lambda self: self.entries)
    @rule(n=st.integers(0, 99), sampler=st.booleans())
    def use(self, n, sampler):
        handle, model_open, own_open = self.pick(n)
        try:
            if isinstance(handle, lb.Model):
                child = handle.sampler(Greedy()) if sampler else handle.context(threads=1)
                self.entries.append((child, model_open, [True]))
            elif isinstance(handle, lb.Context):
                handle.decode([1])
            else:
                handle.accept([1])
        except lb.ClosedError:
            assert not (model_open[0] and own_open[0])
        else:
            assert model_open[0] and own_open[0]

    @precondition(lambda self: self.entries)
    @rule(n=st.integers(0, 99), elsewhere=st.booleans())
    def close(self, n, elsewhere):
        handle, _, own_open = self.pick(n)
        own_open[0] = False
        thread = threading.Thread(target=handle.close)
        (thread.start(), thread.join()) if elsewhere else handle.close()
        assert handle._life._freed

    @precondition(lambda self: self.entries)
    @rule(n=st.integers(0, 99))
    def drop(self, n):
        del self.entries[n % len(self.entries)]

    @invariant()
    def closed_is_truthful(self):
        for handle, model_open, own_open in self.entries:
            assert handle.closed != (model_open[0] and own_open[0])


def test_state_machine():
    run_python(
        """
        from hypothesis.stateful import run_state_machine_as_test
        import tests.conftest  # for the seeded settings
        from tests.core.test_lifetime import Lifetimes
        run_state_machine_as_test(Lifetimes)
    """,
        cwd=ROOT,
    )
