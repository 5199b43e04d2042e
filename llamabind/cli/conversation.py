"""The conversation of `llamabind chat`: its history, its output and its saved files."""

import base64
import json
import sys
from pathlib import Path
from typing import Any

import click

import llamabind as lb
from llamabind.cli import text_files
from llamabind.cli.shared import shown, write
from llamabind.files.storage import replacing, stamp

VERSION = 1  # of a saved conversation
MAX_FILE_BYTES = 1 << 30


class Conversation:
    """A chat history. A message is added only once its answer is complete."""

    def __init__(
        self, llm: "lb.Engine", system: str | None, options: dict[str, Any], shows_speed: bool
    ) -> None:
        self._llm, self._options, self.shows_speed = llm, options, shows_speed
        self._messages: list[Any] = [{"role": "system", "content": system}] if system else []
        self._images: list[dict[str, Any]] = []  # for the next message
        self._stamps: list[list[int]] = []  # identify the files that `save` may replace
        trial: dict[str, Any] = options | {"max_tokens": 0}
        llm.generate([0], **trial).cancel()  # reports a bad flag before the user types

    def clear(self) -> None:
        self._messages = [m for m in self._messages[:1] if m["role"] == "system"]
        self._images, self._stamps = [], []

    def attach(self, path: Path) -> None:
        from llamabind.chat.prompt import attachments

        data = attachments.read("The image", {"type": "image", "image": path}, 0).data
        part = {"type": "image", "image": data}
        self._llm.chat_tokens([{"role": "user", "content": [part]}])  # reports a bad image now
        self._images.append(part)

    def answer(self, text: str, overflow: Any = None) -> None:
        """The answer goes to stdout, and the reasoning and any remarks to stderr."""
        content = [*self._images, {"type": "text", "text": text}] if self._images else text
        asked = [*self._messages, {"role": "user", "content": content}]
        with self._llm.chat(asked, overflow=overflow, **self._options) as generation:
            for chunk in generation:
                if chunk.reasoning:
                    click.secho(shown(chunk.reasoning, sys.stderr), nl=False, err=True, dim=True)
                write(chunk.text)
        write("\n")
        result = generation.result()
        self._messages, self._images = [*asked, result.message], []
        for remark in self._remarks(result):
            click.secho(f"[{remark}]", err=True, dim=True)

    def _remarks(self, result: "lb.Result") -> list[str]:
        usage, timings, remarks = result.usage, result.timings, []
        if usage.dropped_messages:
            remarks.append(
                f"The oldest {usage.dropped_messages} messages no longer fit. See --n-ctx."
            )
        if result.finish_reason == "length":
            flag = (
                "--max-tokens"
                if usage.completion_tokens == self._options["max_tokens"]
                else "--n-ctx"
            )
            remarks.append(f"The answer was cut at {usage.completion_tokens} tokens. See {flag}.")
        if self.shows_speed:
            read = usage.prompt_tokens - usage.cached_tokens
            remarks.append(
                f"Processed {read} prompt tokens in {timings.prompt:.2f} s, and generated "
                f"{usage.completion_tokens} tokens at {timings.tokens_per_second:.1f} tokens/s."
            )
        return remarks

    def save(self, path: Path) -> None:
        """Write the history. It replaces only a file that this conversation was saved to or loaded from."""
        if path.is_file() and path.stat().st_size and stamp(path) not in self._stamps:
            raise lb.InvalidInputError(
                f"{path} holds something other than this conversation. "
                "Name another file, or delete it first."
            )
        saved = {"version": VERSION, "messages": self._messages}
        text = json.dumps(saved, ensure_ascii=False, indent=1, default=_as_base64)
        with replacing(path, 0o600) as scratch:
            scratch.write_text(text + "\n", "utf-8")
        self._stamps.append(stamp(path))

    def load(self, path: Path) -> int:
        """Read a saved conversation or a plain list of messages, and return the message count."""
        from llamabind.chat.prompt import messages as message_checks

        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise lb.InvalidInputError(
                f"{path} is not a file, or is over {MAX_FILE_BYTES >> 30} GiB."
            )
        with path.open("rb") as file:
            text = text_files.read(file, path, limit=MAX_FILE_BYTES)
        try:
            saved = json.loads(text, object_hook=_with_bytes)
            saved = {"messages": saved} if isinstance(saved, list) else saved
            is_newer, messages = saved.get("version", VERSION) > VERSION, list(saved["messages"])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise lb.InvalidInputError(f"{path} is not a saved conversation.") from None
        if is_newer:
            raise lb.InvalidInputError(f"{path} is from a later llamabind. Upgrade to read it.")
        message_checks.check([*messages, {"role": "user", "content": ""}])
        self._messages, self._images, self._stamps = messages, [], [stamp(path)]
        return len(messages)


def _as_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _with_bytes(found: dict[str, Any]) -> dict[str, Any]:
    is_image = found.get("type") == "image" and isinstance(found.get("image"), str)
    return found | {"image": base64.b64decode(found["image"])} if is_image else found
