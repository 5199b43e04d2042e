"""An engine that says what you tell it to, for testing an application with no download."""

import dataclasses
import json
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import pydantic_core
from numpy.typing import NDArray

from llamabind import checks, samplers
from llamabind.chat.tools.calls import ToolCall
from llamabind.chat.tools.plain_tools import CALL_TAG
from llamabind.engine.engine import Engine
from llamabind.engine.replies.reply import Reply
from llamabind.engine.replies.results import Chunk
from llamabind.engine.requests.request import Request
from llamabind.errors import InvalidInputError

__all__ = ["ScriptedEngine", "ScriptedRequest", "scripted_engine"]

# Each other token is one byte, so a reply is dictated a byte at a time.
_CONTROLS = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
_END, _FIRST_BYTE, _SPACE = 2, 4, 260
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ScriptedRequest(NamedTuple):
    """What the engine was asked: the `messages` of a chat or else a `prompt`, and its checked `options` by name."""

    messages: list[dict[str, Any]]
    prompt: str | list[int] | None
    options: Mapping[str, Any]


class ScriptedEngine(Engine):
    """What `scripted_engine` returns. `requests` has a `ScriptedRequest` for each request so far."""

    requests: list[ScriptedRequest]


def scripted_engine(replies: Iterable[Any], **options: Any) -> ScriptedEngine:
    """A real `Engine` on a tiny model, which gives these replies. A token of it is one byte.

    Args:
        replies: One for each request, in order: text, a `ToolCall` or a list of them, an exception to
            raise, or any other value to write as JSON.
        options: Keywords of `Engine`.
    """
    script = _Script(checks.items("replies", replies, "replies"))
    with tempfile.TemporaryDirectory() as folder:
        path = _write_model(Path(folder, "scripted.gguf"))
        settings: dict[str, Any] = {
            "device": "cpu",
            "threads": 1,
            "mmap": False,
            "projector": None,
            "n_ctx": 32768,
        }
        engine = ScriptedEngine(path, **settings | options)
    dispatcher: Any = engine._dispatcher  # noqa: SLF001
    dispatcher._dispatch = script.before(dispatcher._dispatch)  # noqa: SLF001
    engine.requests = script.requests
    return engine


def force(logits: NDArray[np.float32], tokens: list[int]) -> None:
    """Leave only these tokens, as far as a constraint has left them."""
    kept, logits[:] = logits[tokens], -np.inf
    logits[tokens] = kept


class _Script:
    """Gives each request its reply."""

    def __init__(self, replies: list[Any]) -> None:
        self.requests: list[ScriptedRequest] = []
        self._replies, self._lock = deque(replies), threading.Lock()

    def before(
        self, dispatch: Callable[[Request, Reply], None]
    ) -> Callable[[Request, Reply], None]:
        def scripted(request: Request, reply: Reply) -> None:
            if request.kind not in ("chat", "generate"):
                dispatch(request, reply)
            elif isinstance(planned := self._next(request), BaseException):
                reply.fail(planned)
            else:
                dispatch(_dictated(request, reply, planned), reply)

        return scripted

    def _next(self, request: Request) -> Any:
        prompt: Any = request.prompt
        options = vars(request.options) | request.options.sampling
        with self._lock:
            is_chat = request.kind == "chat"
            self.requests.append(
                ScriptedRequest(prompt if is_chat else [], None if is_chat else prompt, options)
            )
            if not self._replies:
                raise InvalidInputError(
                    f"The script has run out: it has no reply for request {len(self.requests)}. Add one."
                )
            return self._replies.popleft()


def _dictated(request: Request, reply: Reply, planned: Any) -> Request:
    calls = planned if isinstance(planned, list | tuple) else [planned]
    options = request.options
    if calls and all(isinstance(call, ToolCall) for call in calls):
        if missing := {call.name for call in calls} - {
            tool["function"]["name"] for tool in options.tools
        }:
            raise InvalidInputError(
                f"The script calls {min(missing)}, which this request does not offer."
            )
        bodies = (_json({"name": call.name, "arguments": call.arguments}) for call in calls)
        text = "\n".join(f"{CALL_TAG}\n{body}\n</tool_call>" for body in bodies)
        _keep_ids(reply, [call.id for call in calls])
    else:
        text = planned if isinstance(planned, str) else _json(planned)
        if options.schema is not None and isinstance(planned, str):
            try:
                text = _json(json.loads(planned))  # in the layout that the constraint has
            except ValueError:
                raise InvalidInputError(
                    f"The scripted reply {checks.show(text)} is not JSON, and the request has a schema."
                ) from None
    options = dataclasses.replace(
        options, sampler=[samplers.Custom(_writing(text, reply)), samplers.Greedy()]
    )
    if labels := options.choices:
        options.choices, options.sampler = [checks.choice("The scripted reply", text, labels)], None
        finish, chances = reply.finish, {label: float(label == text) for label in labels}
        vars(reply)["finish"] = lambda *reason, **extras: finish(
            *reason, **extras | {"choice_probs": chances}
        )
    return dataclasses.replace(request, options=options)


def _json(value: Any) -> str:
    return json.dumps(pydantic_core.to_jsonable_python(value), ensure_ascii=False)


def _keep_ids(reply: Reply, ids: list[str]) -> None:
    add = reply.add

    def with_ids(chunk: Chunk) -> None:
        deltas = tuple(
            dataclasses.replace(delta, id=ids[delta.index]) for delta in chunk.tool_calls
        )
        add(dataclasses.replace(chunk, tool_calls=deltas))

    vars(reply)["add"] = with_ids


def _writing(text: str, reply: Reply) -> Callable[[list[int], NDArray[np.float32]], None]:
    wanted = [_FIRST_BYTE + byte for byte in text.encode()] + [_END]

    def step(tokens: list[int], logits: NDArray[np.float32]) -> None:
        # A constraint writes some of the text itself.
        written = [
            _FIRST_BYTE + 32 if t == _SPACE else t for t in tokens[reply.usage.prompt_tokens :]
        ]
        following = wanted[min(len(written), len(wanted) - 1)]
        force(logits, [following, _SPACE] if following == _FIRST_BYTE + 32 else [following])
        if written != wanted[: len(written)] or logits.max() == -np.inf:
            raise InvalidInputError(
                f"The scripted reply {checks.show(text)} breaks the request's constraints at byte {len(written)}."
            )

    return step


def _write_model(path: Path, width: int = 32) -> Path:
    writer, kinds = gguf.GGUFWriter(path, "llama"), gguf.TokenType
    sizes = {"block_count": 1, "context_length": 1 << 20, "attention.head_count": 1}
    for key, size in (sizes | {"embedding_length": width, "feed_forward_length": width}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*_CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"])
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 3, *[kinds.BYTE] * 256, kinds.NORMAL])
    writer.add_eos_token_id(_END)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(_TEMPLATE)
    shapes: dict[str, tuple[int, ...]] = {
        "token_embd": (_SPACE + 1, width),
        "output_norm": (width,),
    }
    shapes |= dict.fromkeys(["blk.0.attn_norm", "blk.0.ffn_norm"], (width,))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (width, width)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
