from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamabind as lb
from llamabind.samplers import Grammar, Greedy
from tests import checkpoints
from tests.support import MEMORY_KINDS, run_python, tiny_path, vocab_path

TOKENS = [(i * i + 5) % 128 for i in range(200)]


def fresh_logits(model, tokens, **options):
    with model.context(threads=1, **options) as ctx:
        ctx.decode(tokens)
        return ctx.logits()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.std(expected))


def test_outputs_survive_being_split_across_native_batches(tiny):
    with tiny.context(n_seq=2, n_batch=16, n_ubatch=8) as ctx:
        batch = lb.Batch()
        assert batch.add(TOKENS[:10], logits="none") == []
        assert batch.add(TOKENS[50:150], seq=1, logits="all") == list(range(100))
        assert batch.add(TOKENS[10:30]) == [100]
        ctx.decode(batch)
        assert_close(ctx.logits(), fresh_logits(tiny, TOKENS[:30]))
        for row in (0, 17, 99):
            assert_close(ctx.logits(row), fresh_logits(tiny, TOKENS[50 : 51 + row]))


def test_logits_are_safe_to_keep(tiny):
    with tiny.context() as ctx:
        ctx.decode(np.array([1, 2]))
        kept, expected = ctx.logits(), ctx.logits().tolist()
        ctx.decode([3])
    assert kept.dtype == np.float32
    assert kept.tolist() == expected


EDITS = st.tuples(
    st.sampled_from(["add", "add", "remove", "copy", "keep"]),
    st.integers(0, 2),
    st.integers(0, 40),
    st.integers(1, 40),
)


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_memory_edits_match_a_fresh_context(kind):
    @settings(max_examples=15)
    @given(st.lists(EDITS, min_size=3, max_size=8))
    def check(edits):
        expected = [[], [], []]
        with model.context(n_ctx=512, n_seq=3, threads=1) as ctx:
            for edit, seq, a, b in edits:
                tokens = expected[seq]
                if edit == "add":
                    batch = lb.Batch()
                    batch.add(TOKENS[a : a + b], seq=seq)
                    ctx.decode(batch)
                    tokens += TOKENS[a : a + b]
                elif edit == "remove":
                    start, end = min(a, len(tokens)), min(a + b, len(tokens))
                    ctx.memory.remove(seq, start, end)
                    del tokens[start:end]
                elif edit == "copy":
                    ctx.memory.copy(seq, (seq + 1) % 3, min(b, len(tokens)))
                    expected[(seq + 1) % 3] = tokens[:b]
                else:
                    ctx.memory.keep(seq)
                    expected = [tokens if other == seq else [] for other in range(3)]
            for seq, tokens in enumerate(expected):
                assert ctx.memory.tokens(seq) == tokens
                batch = lb.Batch()
                batch.add([7], seq=seq)
                ctx.decode(batch)
                assert_close(ctx.logits(), fresh_logits(model, [*tokens, 7]))

    with lb.Model(tiny_path(kind)) as model:
        check()


def test_shift_keeps_the_cache_and_spares_a_sequence_that_shares_it(quick):
    head, gap, tail = (
        quick.tokenize(t) for t in ("Notes.", " Bread, milk." * 5, " The capital of France is")
    )
    with quick.context(n_ctx=256, n_seq=2) as ctx:
        ctx.decode(head + gap + tail[:-1])
        ctx.memory.remove(0, len(head), len(head + gap), shift=True)
        assert ctx._held.cached[0] == len(head + tail) - 1
        assert "".join(ctx.stream(tail[-1:], max_tokens=1)) == " Paris"

        held = ctx.memory.tokens()
        ctx.memory.copy(0, 1)
        ctx.memory.remove(1, 0, 2, shift=True)
        ctx.decode([30])
        assert ctx.logits().argmax() == fresh_logits(quick, [*held, 30], n_ctx=256).argmax()


def test_overflow_adds_nothing(tiny):
    with tiny.context(n_ctx=256, n_seq=2, n_batch=32) as ctx:
        ctx.decode(TOKENS)
        before = ctx.logits()
        batch = lb.Batch()
        batch.add(TOKENS[:100], seq=1)
        for too_many in (batch, TOKENS[:100]):
            with pytest.raises(lb.ContextOverflowError, match=r"100 more tokens.* 200 of 256"):
                ctx.decode(too_many)
        assert (ctx.memory.tokens(0), ctx.memory.tokens(1)) == (TOKENS, [])
        assert (ctx.logits() == before).all()
        ctx.decode(TOKENS[:56])


def test_a_stream_continues_the_context(quick):
    with quick.context(n_ctx=256) as ctx:
        whole = "".join(ctx.stream("Once upon a time", max_tokens=12))
        ctx.memory.clear()
        first = next(ctx.stream("Once upon a time"))
        assert first + "".join(ctx.stream("", max_tokens=11)) == whole
        assert quick.detokenize(ctx.memory.tokens()) == "Once upon a time" + whole


def test_a_stream_ends_when_the_context_is_full(quick):
    with quick.context(n_ctx=256) as ctx:
        assert len(list(ctx.stream(quick.tokenize(" a" * 250)))) == 6


def test_bos_is_added_only_to_an_empty_context(tmp_path):
    checkpoints.make(tmp_path)
    with lb.Model(lb.convert(tmp_path, tmp_path / "m.gguf")) as model, model.context() as ctx:
        for _ in range(2):
            list(ctx.stream("Hello", max_tokens=0))
        assert model.detokenize(ctx.memory.tokens(), special=True) == "<s>HelloHello"


def test_control_tokens_in_text_stay_text_by_default(quick):
    assert quick.tokenize("<|im_end|>", parse_special=True) == [2]
    assert 2 not in quick.tokenize("<|im_end|>")
    assert (quick.detokenize([2]), quick.detokenize([2], special=True)) == ("", "<|im_end|>")


def test_text_round_trips():
    @given(st.text())
    def check(text):
        assert model.detokenize(model.tokenize(text)) == text

    with lb.Model(vocab_path("qwen2"), vocab_only=True) as model:
        check()


def test_characters_that_span_tokens_stream_whole(quick):
    text = "鱻🧑‍🚀𐍈"
    with (
        quick.context(n_ctx=256) as ctx,
        quick.sampler(Grammar(f'root ::= "{text}"'), Greedy()) as sampler,
    ):
        pieces = list(ctx.stream("Say:", sampler=sampler))
        assert len(ctx.memory.tokens()) > len(text) + 2
    assert "".join(pieces) == text


def test_four_threads_share_one_model(quick):
    def complete(prompt):
        with quick.context(n_ctx=256) as ctx:
            return "".join(ctx.stream(prompt, max_tokens=12))

    prompts = ["One, two,", "The sky is", "import numpy", "Dear Sir,"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(complete, prompts)) == list(map(complete, prompts))


def test_an_open_stream_keeps_other_users_out(quick):
    with quick.context(n_ctx=256) as ctx, ThreadPoolExecutor(1) as pool:
        stream = ctx.stream("One, two,")
        next(stream)
        assert isinstance(pool.submit(ctx.decode, [1]).exception(), lb.BusyError)
        assert pool.submit(next, stream).result()
        stream.close()
        stream = ctx.stream("")
        next(stream)
        ctx.decode([1])
        with pytest.raises(lb.BusyError, match="changed while this stream"):
            next(stream)


@pytest.mark.parametrize(
    "options",
    [
        {"rope_scaling": lb.RopeScaling("linear", 4)},
        {"rope_scaling": lb.RopeScaling("yarn", 4, 64)},
        {"rope_freq_base": 50},
        {"kv_type": "q4_0"},
        {"flash_attention": False},
    ],
    ids=str,
)
def test_context_options_take_effect(tiny, options):
    assert (fresh_logits(tiny, TOKENS, **options) != fresh_logits(tiny, TOKENS)).any()
    assert tiny.n_ctx_train == 256


@pytest.mark.linux
def test_mmap_is_honoured():
    code = """
        model = lb.Model(sys.argv[1], mmap=sys.argv[2] == "True", mlock=True, cpu_experts=True)
        print(sys.argv[1] in open("/proc/self/maps").read())
    """
    for mmap in ("True", "False"):
        assert run_python(code, tiny_path("llama", "moe"), mmap) == mmap


def test_gpu_options_are_refused_on_the_cpu():
    for options in ({"gpu_layers": 3}, {"tensor_split": [1, 1]}, {"split_mode": "tensor"}):
        with pytest.raises(lb.InvalidInputError, match="need a GPU"):
            lb.Model(tiny_path("llama"), device="cpu", **options)
