"""Hints for the keywords, values and calls that people bring from other libraries.

A hint only adds a sentence to the error that would be raised anyway.
"""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, ParamSpec, TypeGuard, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound=type)
_OF_CONTEXTS = "It is a keyword of Engine and of Model.context."
_ADVICE = {
    "model_path": "Give the file as the first argument.",
    "repo_id": "Give 'owner/repo' as the first argument.",
    "filename": "Give 'owner/repo/file.gguf' as the first argument.",
    "n_gpu_layers": "Use gpu_layers=.",
    "main_gpu": "Use device=, such as 'cuda:1'.",
    "n_threads": "Use threads=.",
    "n_threads_batch": "Use threads=.",
    "use_mmap": "Use mmap=.",
    "use_mlock": "Use mlock=.",
    "flash_attn": "Use flash_attention=.",
    "type_k": "Use kv_type=.",
    "type_v": "Use kv_type=.",
    "rpc_servers": "Use rpc=.",
    "rope_freq_scale": "Use rope_scaling=RopeScaling(...).",
    "rope_scaling_type": "Use rope_scaling=RopeScaling(...).",
    "lora_path": "Use adapters={'name': path}, and adapter='name' in a request.",
    "lora_scale": "Use adapter={'name': scale} in a request.",
    "chat_format": "The model's own template is used. For another, give chat_template=.",
    "chat_handler": "The model's own template is used. For images, give projector=.",
    "clip_model_path": "Use projector=.",
    "draft_model": "Use speculate=.",
    "embedding": "Use an Embedder.",
    "logits_all": "Use logprobs= in a request, or score().",
    "verbose": "Set the level of the logger 'llamabind'.",
    "stream": "Every Generation streams: iterate it, or call its result().",
    "messages": "It is a parameter of chat().",
    "prompt": "It is a parameter of generate(). For chat(), use messages=.",
    "response_format": "Use schema=.",
    "functions": "Use tools=.",
    "function_call": "Use tool_choice=.",
    "top_logprobs": "Use logprobs=, which takes the number of alternatives.",
    "mirostat_mode": "Use mirostat=.",
    "temp": "Use temperature=.",
    "echo": "Use prompt_logprobs() for a prompt's log-probabilities.",
    "stopping_criteria": "Use stop=, or cancel() the generation.",
    "add_bos": "Use add_special=.",
    "special": "Use parse_special=.",
    "seed": "Give it to each request, or as defaults={'seed': ...}.",
    **dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), _OF_CONTEXTS),
    **dict.fromkeys(("num_ctx", "max_model_len"), "Use Engine's n_ctx=."),
    **dict.fromkeys(("max_new_tokens", "max_completion_tokens", "num_predict"), "Use max_tokens=."),
    **dict.fromkeys(("options", "sampling_params"), "Pass each option as a keyword of its own."),
    "model": "Give the model as the first argument of the class, such as Engine('owner/repo').",
    "format": "Use schema=.",
    "normalize_embeddings": "Use normalize=.",
    "truncate_dim": "Use embed's dimensions=.",
    "show_progress_bar": "Use progress=.",
}
# For an integer option that was given a bool, or a value below its range such as 0 or -1.
VALUES = {
    "n_ctx": "Leave it out for the default size, or give the number of tokens that you need.",
    "max_tokens": "Leave it out to allow as many tokens as the model and the context do.",
    "seed": "Leave it out for a random seed.",
    "threads": "Leave it out to use the available cores.",
    "top_k": "Use 0 to keep all tokens.",
    "logprobs": "Give the number of alternatives to report for each token, which may be 0.",
}


def _each(names: str, hint: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), hint)


_CHAT = "create_chat_completion create_chat_completion_openai_v1 invoke responses"
_COMPLETE = "__call__ create_completion complete completions"
_EMBED = "create_embedding embeddings embed_documents embed_query"
_AS_DICT = "__getitem__ get choices content response outputs"
# By the name of the class or module, and then of the attribute that it lacks.
ATTRIBUTES = {
    "llamabind": {
        **_each("Llama LLM Client AsyncClient OpenAI", "Use llamabind.Engine('owner/repo')."),
        **_each("chat generate", "It is a method of llamabind.Engine('owner/repo')."),
        **_each("SentenceTransformer embed", "Use llamabind.Embedder('owner/repo').embed(texts)."),
        "CrossEncoder": "Use llamabind.Reranker or llamabind.Classifier.",
        "SamplingParams": "Pass sampling options as keywords of Engine.chat or Engine.generate.",
        "LlamaGrammar": "Pass GBNF text as grammar=, or a JSON Schema as schema=.",
    },
    "Frontend": {  # the base class of Engine and IsolatedEngine
        **_each(_CHAT, "Use chat(messages).result().text."),
        **_each(_COMPLETE, "Use generate(prompt).result().text, or chat() for a chat model."),
        **_each(f"{_EMBED} embed encode", "Use an Embedder for vectors, or tokenize() for ids."),
        **_each("save_state load_state", "Use save_cache() and load_cache()."),
        **_each("eval sample reset", "For low-level decoding, use Model.context()."),
        "apply_chat_template": "Use chat_tokens(messages).",
    },
    "Model": {
        **_each(f"{_CHAT} {_COMPLETE} chat generate", "To generate text, use Engine(model)."),
        **_each(f"{_EMBED} embed encode", "Use an Embedder for vectors, or tokenize() for ids."),
    },
    "Embedder": {
        **_each(f"{_EMBED} encode", "Use embed(texts)."),
        **_each("encode_query encode_document", "Use embed(texts, prompt_name=...)."),
        "similarity": "For normalized vectors, the cosine similarity is a @ b.T.",
        "get_sentence_embedding_dimension": "Use dim.",
        "max_seq_length": "Read max_tokens, or set it with Embedder(source, max_tokens=...).",
    },
    "Reranker": _each("predict rank rerank compute_score", "Use score(query, documents)."),
    "Classifier": _each("__call__ classify predict_proba", "Use predict(texts)."),
    "Generation": _each(
        f"{_AS_DICT} text message reasoning parsed tool_calls tokens logprobs finish_reason",
        "Call result() or await it to get the Result, as in llm.chat(...).result().text.",
    ),
    "Result": _each(_AS_DICT, "The answer is in result.text, and as a dict in result.message."),
    "Chunk": _each(f"{_AS_DICT} delta message", "The new text is in chunk.text."),
}


def no_attribute(what: str, owner: str, name: str) -> AttributeError:
    hint = ATTRIBUTES[owner].get(name)
    return AttributeError(f"{what} has no attribute {name!r}" + (f". {hint}" if hint else ""))


def with_hints(cls: C) -> C:
    """Give a class its hints from `ATTRIBUTES`. Type checkers don't see them, so they still find typos."""
    hints = ATTRIBUTES[cls.__name__]

    def missing(self: object, name: str) -> Any:
        if name in hints and name[0] != "_" and not hasattr(type(self), name):
            raise no_attribute(f"{type(self).__name__!r} object", cls.__name__, name)
        return object.__getattribute__(self, name)  # raises Python's error, or a property's own

    def refuse(method: str, adjective: str) -> Callable[..., NoReturn]:
        def only_a_hint(self: object, /, *arguments: object, **keywords: object) -> NoReturn:
            raise TypeError(f"{type(self).__name__!r} object is not {adjective}. {hints[method]}")

        return only_a_hint

    def assign(self: object, name: str, value: object) -> None:
        if name == "max_seq_length":  # setting it would silently do nothing
            raise no_attribute(f"{type(self).__name__!r} object", cls.__name__, name)
        object.__setattr__(self, name, value)

    added: dict[str, object] = {"__getattr__": missing}
    if "max_seq_length" in hints:
        added["__setattr__"] = assign
    if "__call__" in hints:
        added["__call__"] = refuse("__call__", "callable")
    if "__getitem__" in hints:
        added["__getitem__"] = refuse("__getitem__", "subscriptable")
        added["__iter__"] = getattr(cls, "__iter__", None)  # or iter() would use __getitem__
    if hasattr(cls, "close"):  # the classes that load a model
        added["from_pretrained"] = _NoFromPretrained()
        added["__dir__"] = _listed_names
    for name, value in added.items():
        setattr(cls, name, value)
    return cls


def _listed_names(self: object) -> set[str]:
    return set(object.__dir__(self)) - {"from_pretrained"}


class _NoFromPretrained:
    """There is no `from_pretrained`: the class itself takes a model's name."""

    # `__getattr__` does not see lookups on a class, and a metaclass would conflict with users' own.
    def __get__(self, instance: object, owner: type) -> NoReturn:
        name = owner.__name__
        raise AttributeError(
            f"{name} has no attribute 'from_pretrained'. Call {name}('owner/repo'), "
            "which downloads the model if necessary."
        )


def is_callable(value: object) -> TypeGuard[Callable[..., Any]]:
    """Like `callable`, but False for an object whose `__call__` only raises a hint."""
    return callable(value) and getattr(type(value).__call__, "__name__", "") != "only_a_hint"


def unknown(name: str, known: Iterable[str]) -> TypeError:
    close = difflib.get_close_matches(name, list(known), 1)
    hint = _ADVICE.get(name) or (f"Did you mean {close[0]!r}?" if close else "")
    return TypeError(f"Unexpected keyword argument {name!r}. {hint}".rstrip())


def explained(*typed_dicts: type) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function give a hint for an unknown keyword. The dicts list what its `**` accepts."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        parameters = inspect.signature(function).parameters.values()
        known = {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}
        known.update(*(kind.__annotations__ for kind in typed_dicts))

        @functools.wraps(function)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
            for name in keywords:
                if name not in known:
                    raise unknown(name, known)
            return function(*arguments, **keywords)

        return checked

    return decorate
