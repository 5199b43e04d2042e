"""An engine that gives scripted replies, for testing an application without a download."""

import json
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import pydantic_core
from numpy.typing import NDArray
from typing_extensions import Self

from llamabind import checks, samplers
from llamabind.chat.tools.calls import ToolCall
from llamabind.chat.tools.plain_tools import CALL_TAG
from llamabind.engine.engine import Engine, LocalDispatcher
from llamabind.engine.replies.reply import Reply
from llamabind.engine.replies.results import Chunk, FinishReason
from llamabind.engine.requests.options import Options
from llamabind.engine.requests.request import Request
from llamabind.errors import InvalidInputError
from llamabind.tokens import common_length

__all__ = ["ScriptedEngine", "ScriptedRequest", "scripted_engine"]

# Every token but these is one byte, so a reply is forced one byte at a time.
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


class _ScriptedReply(Reply):
    """Checks what the model wrote against the script, and adds what the model cannot write."""

    text: str | None = None  # None for a request that is not scripted, such as `score`
    call_ids: Sequence[str] = ()
    labels: Sequence[str] = ()

    def dictate(self, tokens: list[int], logits: NDArray[np.float32]) -> None:
        """A sampler step that leaves only the script's next byte."""
        written = _token_bytes(tokens[self.usage.prompt_tokens :])
        wanted = (self.text or "").encode()
        following = [_FIRST_BYTE + byte for byte in wanted[len(written) :][:1]] or [_END]
        force(logits, [*following, _SPACE] if following == [_FIRST_BYTE + 32] else following)
        if not wanted.startswith(written) or logits.max() == -np.inf:
            raise self._refusal(written)

    def add(self, chunk: Chunk) -> None:
        ids = dict(enumerate(self.call_ids))
        calls = tuple(replace(call, id=ids.get(call.index, call.id)) for call in chunk.tool_calls)
        super().add(replace(chunk, tool_calls=calls))

    def finish(self, finish_reason: FinishReason, **extras: Any) -> None:
        if self.text is not None:
            # A constraint writes some text itself, and may end the answer with no further step.
            written, wanted = _token_bytes(self.result().tokens), self.text.encode()
            is_cut = finish_reason == "length" or extras.get("stop") is not None
            if written != (wanted[: len(written)] if is_cut else wanted):
                self.fail(self._refusal(written))
        if self.labels:
            extras["choice_probs"] = {label: float(label == self.text) for label in self.labels}
        super().finish(finish_reason, **extras)

    def _refusal(self, written: bytes) -> InvalidInputError:
        at = common_length(list(written), list((self.text or "").encode()))
        return InvalidInputError(
            f"The scripted reply {checks.show(self.text)} breaks the request's constraints at byte {at}."
        )


class _ScriptedDispatcher(LocalDispatcher):
    """Has the model write the script's next reply for each request."""

    reply_class = _ScriptedReply
    script: list[Any]
    requests: list[ScriptedRequest]
    _lock = threading.Lock()

    def _dispatch(self, request: Request, reply: Reply) -> None:
        if request.kind in ("chat", "generate") and isinstance(reply, _ScriptedReply):
            if isinstance(planned := self._next(request), BaseException):
                reply.fail(planned)
                return
            request = replace(request, options=_dictated(request.options, reply, planned))
        super()._dispatch(request, reply)

    def _next(self, request: Request) -> Any:
        prompt: Any = request.prompt
        messages, text = (prompt, None) if request.kind == "chat" else ([], prompt)
        options = vars(request.options) | request.options.sampling
        with self._lock:
            self.requests.append(ScriptedRequest(messages, text, options))
            if not self.script:
                raise InvalidInputError(
                    f"The script has run out: it has no reply for request {len(self.requests)}. Add one."
                )
            return self.script.pop(0)


class ScriptedEngine(Engine):
    """What `scripted_engine` returns. `requests` has a `ScriptedRequest` for each request so far."""

    requests: list[ScriptedRequest]
    _dispatcher: _ScriptedDispatcher
    _dispatcher_class = _ScriptedDispatcher

    def _follow(self, script: list[Any]) -> Self:
        self._dispatcher.script = script
        self._dispatcher.requests = self.requests = []
        return self


def scripted_engine(replies: Iterable[Any], **options: Any) -> ScriptedEngine:
    """A real `Engine` on a tiny model, which gives these replies. A token of it is one byte.

    Args:
        replies: One for each request, in order: text, a `ToolCall`, a list of calls and texts, an
            exception to raise, or any other value to write as JSON.
        options: Keywords of `Engine`.
    """
    script = checks.items("replies", replies, "replies")
    settings = {"device": "cpu", "threads": 1, "mmap": False, "projector": None, "n_ctx": 32768}
    keywords: dict[str, Any] = settings | options
    with tempfile.TemporaryDirectory() as folder:
        engine = ScriptedEngine(_write_model(Path(folder, "scripted.gguf")), **keywords)
    return engine._follow(script)  # noqa: SLF001


def force(logits: NDArray[np.float32], tokens: list[int]) -> None:
    """Mask every token but these. A token that a constraint has masked stays masked."""
    kept, logits[:] = logits[tokens], -np.inf
    logits[tokens] = kept


def _dictated(options: Options, reply: _ScriptedReply, planned: Any) -> Options:
    """The options under which the model writes this reply."""
    parts = planned if isinstance(planned, list | tuple) else [planned]
    if calls := [part for part in parts if isinstance(part, ToolCall)]:
        offered = {tool["function"]["name"] for tool in options.tools}
        if missing := {call.name for call in calls} - offered:
            raise InvalidInputError(
                f"The script calls {min(missing)}, which this request does not offer."
            )
        texts = [part for part in parts if not isinstance(part, ToolCall)]
        said = "".join(
            checks.utf8("The text beside a scripted tool call", t).decode() for t in texts
        )
        bodies = (_json({"name": call.name, "arguments": call.arguments}) for call in calls)
        reply.text = said + "\n".join(f"{CALL_TAG}\n{body}\n</tool_call>" for body in bodies)
        reply.call_ids = [call.id for call in calls]
    elif options.schema is not None and isinstance(planned, str):
        try:
            reply.text = _json(json.loads(planned))  # in the layout that the constraint has
        except ValueError:
            raise InvalidInputError(
                f"The scripted reply {checks.show(planned)} is not JSON, and the request has a schema."
            ) from None
    else:
        reply.text = planned if isinstance(planned, str) else _json(planned)
    dictated = replace(options, sampler=[samplers.Custom(reply.dictate), samplers.Greedy()])
    if options.choices:
        label = checks.choice("The scripted reply", reply.text, options.choices)
        reply.labels, dictated.choices, dictated.sampler = options.choices, [label], None
    return dictated


def _json(value: Any) -> str:
    return json.dumps(pydantic_core.to_jsonable_python(value), ensure_ascii=False)


def _token_bytes(tokens: Sequence[int]) -> bytes:
    return bytes(32 if token == _SPACE else token - _FIRST_BYTE for token in tokens)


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
