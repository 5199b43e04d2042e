"""What to say about an unknown keyword, and about llama-cpp-python's in particular."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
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
}


def unknown(name: str, known: Iterable[str]) -> TypeError:
    close = difflib.get_close_matches(name, list(known), 1)
    hint = _ADVICE.get(name) or (f"Did you mean {close[0]!r}?" if close else "")
    return TypeError(f"Unexpected keyword argument {name!r}. {hint}".rstrip())


def explained(*typed_dicts: type) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Have a function raise `unknown`, before anything else. The dicts name what its `**` takes."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        known = set(inspect.signature(function).parameters)
        known.update(*(kind.__annotations__ for kind in typed_dicts))

        @functools.wraps(function)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
            for name in keywords:
                if name not in known:
                    raise unknown(name, known)
            return function(*arguments, **keywords)

        return checked

    return decorate
