"""Frameworks in their default modes, on an engine in this process. Run `make test-frameworks`."""

import asyncio
import socket

import openai
import pydantic
import pytest

import llamabind as lb
from llamabind.server import async_http_client, create_app, http_client
from tests.embed.test_embedder import MINILM

pytestmark = pytest.mark.slow
CAPITAL = "What is the capital of France?"
WEATHER = "Call the weather tool for Paris."
LONG = "The ferry leaves the harbour at six. " * 130 + "The key is under the blue flowerpot."
URL = "http://llamabind.invalid/v1"


class Report(pydantic.BaseModel):
    """The weather in a city."""

    city: str
    degrees: int


@pytest.fixture(scope="module")
def app():
    source, defaults = (
        "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M",
        {"temperature": 0, "max_tokens": 80},
    )
    with lb.Engine(source, n_ctx=4096, defaults=defaults) as llm, lb.Embedder(MINILM) as embedder:
        yield create_app({"chat": llm, "embed": {"source": embedder, "truncate": True}})


@pytest.fixture(autouse=True)
def no_sockets(monkeypatch):
    attempts = []

    def refuse(*args, **keywords):
        attempts.append(args)
        raise OSError("This test may use no network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, refuse)
    yield
    assert attempts == []


def async_client(app):
    return openai.AsyncOpenAI(api_key="unused", base_url=URL, http_client=async_http_client(app))


@pytest.fixture
def weather():
    def weather(city: str) -> str:
        """Get the weather in a city."""
        return f"It is 21 degrees in {city}."

    return weather


def test_langchain(app, weather):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    local = {"api_key": "unused", "base_url": URL, "http_client": http_client(app)}
    local["http_async_client"] = async_http_client(app)
    model = ChatOpenAI(model="chat", **local)
    assert "Paris" in asyncio.run(model.ainvoke(CAPITAL)).content
    assert "Paris" in model.invoke(CAPITAL).content
    assert "Paris" in "".join(chunk.content for chunk in model.stream(CAPITAL))
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **local)
    assert (
        len(embeddings.embed_query("Hi")) == len(asyncio.run(embeddings.aembed_query("Hi"))) == 384
    )
    assert len(embeddings.embed_documents([LONG])[0]) == 384
    agent = create_agent(model, [weather], response_format=Report)
    state = agent.invoke({"messages": [WEATHER]}, {"recursion_limit": 8})
    assert state["structured_response"] == Report(city="Paris", degrees=21)


def test_llama_index(app, weather):
    from llama_index.core.prompts import PromptTemplate
    from llama_index.core.tools import FunctionTool
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.llms.openai_like import OpenAILike

    local = {"api_key": "unused", "api_base": URL, "http_client": http_client(app)}
    local["async_http_client"] = async_http_client(app)
    kind = {"context_window": 4096, "is_chat_model": True, "is_function_calling_model": True}
    model = OpenAILike(model="chat", **kind, **local)
    assert "Paris" in model.complete(CAPITAL).text
    assert "Paris" in "".join(chunk.delta for chunk in model.stream_complete(CAPITAL))
    assert "Paris" in asyncio.run(model.acomplete(CAPITAL)).text
    embedding = OpenAILikeEmbedding(model_name="embed", **local)
    assert len(embedding.get_text_embedding("Hi")) == 384
    assert len(asyncio.run(embedding.aget_text_embedding("Hi"))) == 384
    found = model.predict_and_call([FunctionTool.from_defaults(weather)], WEATHER)
    report = model.structured_predict(Report, PromptTemplate("{text}"), text=found.response)
    assert report == Report(city="Paris", degrees=21)


def test_llama_index_on_a_long_document():
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.core.node_parser import SentenceSplitter
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding

    with http_client({"embed": {"source": MINILM, "truncate": True, "threads": 1}}) as http:
        embedding = OpenAILikeEmbedding(
            model_name="embed", api_key="unused", api_base=URL, http_client=http
        )
        documents = [Document(text=LONG)]
        VectorStoreIndex.from_documents(documents, embed_model=embedding)  # in its default chunks
        index = VectorStoreIndex.from_documents(
            documents,
            embed_model=embedding,
            transformations=[SentenceSplitter(chunk_size=200, chunk_overlap=20)],
        )
        assert "flowerpot" in index.as_retriever().retrieve("Where is the key?")[0].text


def test_pydantic_ai(app, weather):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def main():
        client = async_client(app)
        model = OpenAIChatModel("chat", provider=OpenAIProvider(openai_client=client))
        assert "Paris" in (await Agent(model).run(CAPITAL)).output
        async with Agent(model).run_stream(CAPITAL) as stream:
            assert "Paris" in await stream.get_output()
        agent = Agent(model, tools=[weather], output_type=Report)
        return (await agent.run(WEATHER, usage_limits=UsageLimits(request_limit=4))).output

    assert asyncio.run(main()) == Report(city="Paris", degrees=21)
    model = OpenAIChatModel("chat", provider=OpenAIProvider(openai_client=async_client(app)))
    assert "Paris" in Agent(model).run_sync(CAPITAL).output


def test_openai_agents(app, weather):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)

    async def main():
        client = async_client(app)
        model = OpenAIResponsesModel("chat", client)
        assert "Paris" in (await Runner.run(Agent("plain", model=model), CAPITAL)).final_output
        stream = Runner.run_streamed(Agent("plain", model=model), CAPITAL)
        assert len([event async for event in stream.stream_events()]) > 3
        assert "Paris" in stream.final_output
        agent = Agent("tools", model=model, tools=[function_tool(weather)], output_type=Report)
        return (await Runner.run(agent, WEATHER, max_turns=4)).final_output

    assert asyncio.run(main()) == Report(city="Paris", degrees=21)
    agent = Agent("plain", model=OpenAIResponsesModel("chat", async_client(app)))
    assert "Paris" in Runner.run_sync(agent, CAPITAL).final_output


def test_instructor(app):
    import instructor

    client = instructor.from_openai(
        openai.OpenAI(api_key="unused", base_url=URL, http_client=http_client(app))
    )
    messages = [{"role": "user", "content": "It is 21 degrees in Paris."}]
    request = {"model": "chat", "messages": messages, "response_model": Report}
    assert client.create(**request).model_dump() == {"city": "Paris", "degrees": 21}
    assert list(client.create_partial(**request))[-1].degrees == 21
    assert asyncio.run(instructor.from_openai(async_client(app)).create(**request)).degrees == 21
