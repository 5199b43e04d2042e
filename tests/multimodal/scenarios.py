"""Chats with attachments, whose answers must not depend on the cache or on other streams.

A subclass of `Scenarios` gives the fixtures `model`, `attach` and `check`. `attach(i)` is a part of a message,
and `check(messages, result)` compares the result's logprobs with a reference.
"""

import io
import wave

import numpy as np
import pytest
from PIL import Image

import llamabind as lb
from llamabind.engine.cache.tier_manager import TierManager

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": 8, "ignore_eos": True}


def image(index):
    """Smooth colours. Even ones are wide, and odd ones tall."""
    cells = np.random.default_rng(index).integers(0, 256, (5, 5, 3), np.uint8)
    size, file = (336, 528) if index % 2 else (480, 384), io.BytesIO()
    Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC).save(file, "PNG")
    return {"type": "image", "image": file.getvalue()}


def sound(index):
    """A rising tone over noise."""
    seconds, file = np.arange(16000 * (20 + index)) / 16000, io.BytesIO()
    tone = np.sin(2 * np.pi * (200 + 700 * index + 40 * seconds) * seconds)
    samples = 12000 * tone + np.random.default_rng(index).normal(0, 300, len(seconds))
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return {"type": "audio", "audio": file.getvalue()}


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def engine(model, **options):
    return lb.Engine(model, **{"n_ctx": 4096, "chat_template": TEMPLATE, **options})


def ask(llm, messages, **options):
    return llm.chat(messages, **GREEDY, **options).result()


def later_turn(*parts):
    return [{"role": "assistant", "content": "A thing."}, user(*parts)]


def end_of_attachments(llm, messages):
    return max(i for i, token in enumerate(llm.chat_tokens(messages)) if token < 0) + 1


class Scenarios:
    @pytest.fixture
    def llm(self, model):
        with engine(model) as llm:
            yield llm

    def test_text_alone(self, llm, check):
        check(messages := [user("Name the third thing.")], ask(llm, messages))

    def test_one_attachment(self, llm, attach, check):
        check(messages := [user("Look:", attach(0), "What is this?")], ask(llm, messages))

    def test_two_of_different_shapes_and_text_after_them(self, llm, attach, check):
        messages = [user(attach(0), "and", attach(1), "Tell them apart. " * 12)]
        check(messages, ask(llm, messages))

    def test_the_check_tells_attachments_apart(self, llm, attach, check):
        result = ask(llm, [user(attach(2), "What?")])
        with pytest.raises(AssertionError):
            check([user(attach(0), "What?")], result)

    def test_the_same_chat_and_a_later_turn_come_from_the_cache(self, llm, attach, check):
        first = [user(attach(0), "What is this?")]
        ask(llm, first)
        for messages in (first, first + later_turn("And this?", attach(1), "Say.")):
            check(messages, result := ask(llm, messages))
            assert result.usage.cached_tokens >= end_of_attachments(llm, first)

    def test_another_question_does_not_encode_again(self, llm, attach, check):
        ask(llm, [user(attach(1), "What is this? Answer at length, and with all the details.")])
        for question in ("Where is it?", "What colour is it?"):
            check(messages := [user(attach(1), question)], result := ask(llm, messages))
            assert result.usage.cached_tokens >= end_of_attachments(llm, messages)

    def test_an_evicted_chat_is_restored(self, model, llm, attach, check, monkeypatch):
        monkeypatch.setattr(
            TierManager, "note_step", lambda *_: None
        )  # or so quick a model would not bother
        first = [user("Think hard. " * 30, attach(0), "What is this?")]
        messages = first + later_turn("Why?")
        with engine(model, n_ctx=len(llm.chat_tokens(messages)) + 16, max_parallel=1) as small:
            ask(small, first)
            for other in "AB":
                ask(small, [user(f"{other} test. " * 30, attach(1), "What?")], cache=other)
            check(messages, result := ask(small, messages))
            assert small.stats().ram_hits == 1
            assert result.usage.cached_tokens >= end_of_attachments(small, first)

    def test_a_saved_cache_is_restored(self, model, llm, attach, check, tmp_path):
        ask(llm, first := [user(attach(0), "What is this?")])
        llm.save_cache(tmp_path / "cache")
        with engine(model) as later:
            later.load_cache(tmp_path / "cache")
            check(messages := first + later_turn("Why?"), result := ask(later, messages))
            assert result.usage.cached_tokens >= end_of_attachments(later, first)

    def test_streams_at_once(self, llm, attach, check):
        chats = [[user(attach(i % 2), f"Question {i}?")] for i in range(3)] + [[user("Only text.")]]
        started = [llm.chat(messages, **GREEDY) for messages in chats]
        for messages, generation in zip(chats, started, strict=True):
            check(messages, generation.result())

    def test_the_context_is_counted_in_cells_and_not_in_positions(self, model, attach):
        with engine(model, n_ctx=1024) as llm:
            messages = [user(attach(0), "What?")]
            result = llm.chat(messages, temperature=0, ignore_eos=True).result()
            assert result.usage.prompt_tokens + result.usage.completion_tokens == 1024
            with pytest.raises(lb.ContextOverflowError):
                ask(llm, [user(*map(attach, range(14)))])
