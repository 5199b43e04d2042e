"""LangChain's classes for Ollama, against our server. Run `make test-frameworks`."""

import asyncio
from typing import Literal

import numpy as np
import pydantic
import pytest

import llamabind as lb
from llamabind.server import create_app
from tests.embed.test_embedder import MINILM
from tests.support import script, serving, template

pytestmark = pytest.mark.slow
CAPITAL = "What is the capital of France?"
GREEDY = {"temperature": 0, "num_predict": 24, "validate_model_on_init": True}


class Capital(pydantic.BaseModel):
    """A capital city."""

    city: Literal["Paris"]


@pytest.fixture(scope="module")
def embedder():
    with lb.Embedder(MINILM, threads=1) as embedder:
        yield embedder


@pytest.fixture(scope="module")
def url(quick, embedder):
    with (
        lb.Engine(quick, n_ctx=1024, threads=1) as llm,
        serving(create_app({"chat": llm, "embed": embedder})) as url,
    ):
        yield url


def test_chats_and_completions(url):
    from langchain_ollama import ChatOllama, OllamaLLM

    chat = ChatOllama(model="chat", base_url=url, **GREEDY)
    llm = OllamaLLM(model="chat:latest", base_url=url, **GREEDY)
    answer = chat.invoke(CAPITAL)
    assert "Paris" in answer.content
    assert answer.usage_metadata["output_tokens"] > 0
    assert "".join(part.content for part in chat.stream(CAPITAL)) == answer.content
    assert llm.invoke(CAPITAL) == answer.content
    assert chat.with_structured_output(Capital).invoke(CAPITAL) == Capital(city="Paris")

    async def main():
        streamed = "".join([part.content async for part in chat.astream(CAPITAL)])
        return streamed, (await chat.ainvoke(CAPITAL)).content, await llm.ainvoke(CAPITAL)

    assert asyncio.run(main()) == (answer.content,) * 3


def test_embeddings(url, embedder):
    from langchain_ollama import OllamaEmbeddings

    client = OllamaEmbeddings(model="embed", base_url=url, validate_model_on_init=True)
    texts = ["A ferry.", "Bread."]
    expected = embedder.embed(texts, normalize=True)
    np.testing.assert_allclose(client.embed_documents(texts), expected, atol=1e-4)
    np.testing.assert_allclose(asyncio.run(client.aembed_documents(texts)), expected, atol=1e-4)


@pytest.mark.parametrize("is_async", [False, True])
def test_reasoning_a_call_and_its_result(shallow, is_async):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_ollama import ChatOllama

    @tool
    def weather(city: str) -> str:
        """Get the weather in a city."""
        return f"It is 21 degrees in {city}."

    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    options = {"chat_template": template("Qwen-Qwen3-0.6B"), "n_ctx": 1024, "threads": 1}
    options["defaults"] = {"sampler": script(shallow, f"Hm.\n</think>\n\n{call}")}
    with lb.Engine(shallow, **options) as llm, serving(create_app({"m": llm})) as url:

        def ask(messages, **more):
            chat = ChatOllama(model="m", base_url=url, reasoning=True, **more).bind_tools([weather])
            return asyncio.run(chat.ainvoke(messages)) if is_async else chat.invoke(messages)

        question = HumanMessage("Is it warm in Oslo?")
        first = ask([question])
        assert first.additional_kwargs["reasoning_content"].strip() == "Hm."
        result = weather.invoke(*first.tool_calls)
        assert result.content == "It is 21 degrees in Oslo."
        second = ask([question, first, result], num_predict=1)
        shown = len(llm.tokenize(call + result.content))
        assert second.usage_metadata["input_tokens"] > first.usage_metadata["input_tokens"] + shown
