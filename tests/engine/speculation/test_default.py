"""`speculate="auto"`: where it drafts, and that nothing but the speed shows it."""

from types import SimpleNamespace

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llamabind as lb
from llamabind.backend import determinism, system
from llamabind.backend.runner import NotFinite
from llamabind.cli.shared import engine_options
from llamabind.cli.shared import given as given_options
from llamabind.engine.cache.prefix_cache import Scope
from llamabind.engine.replies.reply import Reply
from llamabind.engine.speculation.drafters import NgramDrafter
from llamabind.engine.speculation.planner import DraftPlanner
from llamabind.engine.tasks.task import Task
from llamabind.samplers import Dist, Temperature
from llamabind.testing import scripted_engine
from tests.support import rewrite_gguf, run_python, tiny_path, worker_of

needs_ours = pytest.mark.skipif(
    system.kernels() not in determinism.KERNELS, reason="our kernels are not in use"
)
PROMPT = [5, 5, 6, 5, 6, 6, 5, 5, 5, 6, 5, 6, 5, 5, 6, 6, 6, 5] * 2


def drafts(path, **options):
    with lb.Engine(path, n_ctx=256, threads=1, **options) as llm:
        return worker_of(llm).speculator is not None


def task_with(tokens):
    return Task(tokens, len(tokens) - 1, Scope(), Reply(), None)


@needs_ours
@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("llama", {}, True),
        ("llama", {"speculate": None}, True),
        ("llama", {"kv_type": "q8_0"}, True),
        ("llama moe", {}, True),
        ("gemma2", {}, True),
        ("llama", {"speculate": False}, False),
        ("llama", {"kv_type": "f32"}, False),
        ("llama", {"flash_attention": False}, False),
        ("deepseek41 moe", {}, False),
        ("qwen35", {}, False),
        ("mamba", {}, False),
    ],
    ids=str,
)
def test_where_it_drafts(model, options, expected):
    assert drafts(tiny_path(*model.split()), device="cpu", **options) == expected


def test_not_with_alibi(tmp_path):
    alibi = {"llama.attention.max_alibi_bias": 8.0}
    assert not drafts(rewrite_gguf(tiny_path("llama"), tmp_path / "m.gguf", alibi), device="cpu")


def test_not_on_upstream_s_kernels():
    code = "print(lb.Engine(sys.argv[1], device='cpu')._dispatcher.worker.speculator)"
    assert run_python(code, tiny_path("llama"), env={"LLAMABIND_KERNELS": "upstream"}) == "None"


def test_on_a_gpu_it_neither_drafts_nor_reserves_memory(gpu):
    demands = []
    for speculate in (False, "auto"):
        with lb.Engine(tiny_path("llama"), n_ctx=256, threads=1, speculate=speculate) as llm:
            assert "cpu" not in llm.model.layer_devices
            assert worker_of(llm).speculator is None
            demands.append(llm.model._weights._demand)  # all that the layers are placed by
    assert demands[0] == demands[1]


def test_true_is_refused_with_the_choices(tiny):
    with pytest.raises(lb.InvalidInputError, match="'auto', False, 'ngram'"):
        lb.Engine(tiny, speculate=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], {}),
        (["--speculate=off"], {"speculate": False}),
        (["--speculate=mtp"], {"speculate": "mtp"}),
    ],
)
def test_the_command_line_s_option(arguments, expected):
    command = click.command()(engine_options(lambda **flags: given_options(flags)))
    found = command.main(arguments, standalone_mode=False)
    assert {key: found[key] for key in found.keys() & {"speculate"}} == expected


@needs_ours
@pytest.mark.parametrize("keyword", ["logits_processor", "sampler"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_results_and_a_function_s_calls_are_those_without_it(always, kind, keyword):
    def run(speculate):
        calls, results = [], []

        def function(tokens, logits):
            calls.append((tokens, logits.tobytes()))
            logits[5:7] += 50

        steps = [function, Temperature(2), Dist(3)]
        options = {"sampler": steps} if keyword == "sampler" else {keyword: function, "seed": 3}
        with lb.Engine(tiny_path(kind), device="cpu", threads=1, speculate=speculate) as llm:
            prompt = PROMPT
            for length in (40, 7, 12):
                result = llm.generate(prompt, max_tokens=length, logprobs=3, **options).result()
                results.append((result.tokens, result.logprobs, result.usage))
                prompt = [*prompt, *result.tokens, 6]
            return SimpleNamespace(calls=calls, results=results, worker=worker_of(llm))

    plain, drafted = run(False), run("auto")
    assert drafted.worker.speculator.accepted > 5
    assert drafted.results == plain.results
    assert drafted.calls == plain.calls


@needs_ours
@pytest.mark.parametrize("length", range(20, 26))
def test_an_answer_that_ends_within_a_draft_is_cached_whole(always, length):
    text, usages = "abcdefghijklmnopqrstuvwxyz0123456789", []
    for speculate in (False, "auto"):
        with scripted_engine([text[:length], "."], speculate=speculate, n_ctx=256) as llm:
            first = llm.generate(text).result()
            usages.append(llm.generate(f"{text}{first.text}!").result().usage)
    assert worker_of(llm).speculator.accepted
    assert usages[0] == usages[1]


@needs_ours
def test_a_draft_that_gives_nan_does_not_fail_its_request(always, tiny):
    with lb.Engine(tiny, n_ctx=256, threads=1) as llm:
        runner, failed = worker_of(llm).runner, []
        step = runner.step

        def failing(spans):
            if spans[0].n_outputs > 1:
                failed.append(spans)
                raise NotFinite("not finite")
            return step(spans)

        runner.step = failing
        assert llm.generate([5] * 9, max_tokens=9, logit_bias={5: 50}).result().tokens == (5,) * 9
    assert failed


# The bytes of these tokens match across the boundaries between them.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=60))
def test_a_draft_follows_the_latest_match(tokens):
    drafter, task = NgramDrafter(), task_with([])
    for token in tokens:
        task.tokens.append(token)
        seen = task.tokens
        ends = [end for end in range(4, len(seen)) if seen[end - 4 : end] == seen[-4:]]
        assert (drafter.kind(task) is not None) == bool(ends)
        if ends:
            assert drafter.draft(task, 1) == [seen[ends[-1]]]


def test_images_whose_positions_repeat_get_no_drafts():
    for cells, expected in [([-2, -4], [1]), ([-2, -(1 << 60) - 1], None)]:
        drafter, task = NgramDrafter(only_if_exact=True), task_with([*cells, *[1, 2, 3, 4] * 2])
        task.media = {-2: None}
        assert (drafter.kind(task) and drafter.draft(task, 1)) == expected


def test_many_streams_do_not_draft_once_each_token_has_its_own_cost():
    planner = DraftPlanner()
    for size in (32, 64):
        planner.costs.record(size, size / 100)
    for _ in range(10):
        planner.record("good", 15, 14)
    assert planner.length("good", 31, 32, 32, 0)[0] == 0
