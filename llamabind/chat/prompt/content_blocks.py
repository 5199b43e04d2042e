"""Reads a message's content blocks in any provider's format. No content is dropped silently."""

import json
from collections.abc import Mapping
from typing import Any

from llamabind import checks
from llamabind.chat.prompt import attachments
from llamabind.chat.prompt.provider_formats import as_dict, as_text, text_of, typed
from llamabind.errors import InvalidInputError

LANGUAGE_KEYS = ("source_lang_code", "target_lang_code")  # on a part, for TranslateGemma
_TEXT = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "text-plain")
_FILES = ("file", "input_file", "container_upload", "video", "video_url", "audio_url")
_FILE_KEYS = (*_FILES, "file_id", "file_url", "file_data", "base64", "source")
_MEDIA_KEYS = (*attachments.TYPES, "source", "base64", "data", "file_id")
_BOOKKEEPING = ("tool_addition", "tool_removal", "mcp_tool_listing", "fallback", "step-start")
# Suffixes of the block types that only their own provider can act on, such as hosted tools.
_HOSTED = ("_tool_use", "_tool_result", "compaction", "tool_reference", "browser_state")
_HINTS = {"cache_control", "prompt_cache_breakpoint", "citations", "annotations", "logprobs"}
_HINTS |= {"id", "index", "extras", "meta", "_meta", "parsed", "parsed_output"}


class MessageContent:
    """The blocks of one message, sorted into the fields that a chat template takes."""

    def __init__(self, role: str, copier: checks.Copier) -> None:
        self._role, self._copier = role, copier
        self._size, self._after_text = 0, False
        self.texts: list[str] = []
        self.media: list[attachments.Attachment] = []
        self.thoughts: list[str] = []
        self.calls: list[Mapping[str, Any]] = []
        self.results: list[dict[str, Any]] = []  # as tool messages
        self.languages: dict[str, str] = {}

    def add_text(self, where: str, given: object) -> None:
        """Append text, with a line break before it if the previous part was text too."""
        self.texts.append("\n" * self._after_text + checks.utf8(where, given).decode())
        self._size, self._after_text = self._size + len(self.texts[-1]), True
        checks.integer("The length of the messages' text", self._size, 0, checks.MAX_TEXT_BYTES)

    def add(self, where: str, content: object, depth: int = 0) -> None:
        checks.integer("The nesting of a message's blocks", depth, 0, 2)
        is_result = self._role == "tool" and not depth
        if isinstance(content, str):
            self.add_text(where, content)
        elif is_result and _is_data(content):
            self._add_data(where, content)
        elif content is not None:
            for index, part in enumerate(checks.items(where, content, "parts, or a str")):
                name = f"{where}, part {index},"
                if isinstance(part, str):
                    self.add_text(name, part)
                elif is_result and not _is_block(part):
                    self._add_data(name, part)
                elif (block := as_dict(part)) is None:
                    raise checks.wrong_type(name, part, "a dict")
                else:
                    self._add_block(name, typed(block), depth)

    def _add_data(self, where: str, value: object) -> None:
        self.add_text(where, json.dumps(self._copier.copy(where, value), ensure_ascii=False))

    def _add_block(self, where: str, block: dict[str, Any], depth: int) -> None:
        kind = checks.utf8(f"{where} has a 'type' that", block.get("type")).decode()
        for key in block.keys() & LANGUAGE_KEYS:
            self.languages[key] = checks.utf8(f"{where} has a {key} that", block[key]).decode()
        if kind in (*_TEXT, "refusal"):
            self.add_text(where, block.get("text", block.get("refusal")))
        elif kind in attachments.TYPES:
            checks.integer(
                "The number of images and audio clips",
                len(self.media) + 1,
                0,
                attachments.MAX_COUNT,
            )
            self.media.append(attachments.read(where, block, self._size))
            self._after_text = False
        elif kind in ("document", "search_result"):
            self._add_document(where, block, depth)
        elif kind in ("thinking", "reasoning", "redacted_thinking"):
            self.thoughts += filter(None, [text_of(block)])
        elif kind in ("tool_use", "tool_call"):
            self.calls.append(block)
        elif kind == "tool_result":
            if stray := next(filter(block.get, ("text", "output", "result")), None):
                raise InvalidInputError(
                    f"{where} has the key {stray!r}, which the model would not see. Use 'content'."
                )
            result = {key: block[key] for key in ("content", "name", "is_error") if key in block}
            self.results.append(result | {"tool_call_id": block.get("tool_use_id", "")})
        elif kind in _BOOKKEEPING:
            pass
        elif kind not in _FILES and (self._role == "assistant" or kind.endswith(_HOSTED)):
            self.add_text(where, as_text(self._copier.copy(where, block)))
        else:
            raise InvalidInputError(
                f"{where} has the type {checks.show(kind)}, which the model would not see. "
                "Send its content as text, an image or audio."
            )

    def _add_document(self, where: str, block: dict[str, Any], depth: int) -> None:
        headings, body = ("title", "source"), block.get("content")
        if block["type"] == "document":
            headings, source = ("title", "context"), as_dict(block.get("source")) or {}
            body = source.get("data" if source.get("type") == "text" else "content")
            if body is None:
                raise InvalidInputError(
                    f"{where} is a document whose source is {checks.show(source.get('type'))}. "
                    "llamabind reads no PDF and fetches nothing, so send the document's text."
                )
        for heading in filter(None, map(block.get, headings)):
            self.add_text(where, heading)
        self.add(where, body, depth + 1)


def _is_data(content: object) -> bool:
    """Whether a tool result is a function's return value, as opposed to a list of blocks or strings."""
    if isinstance(content, list | tuple):
        return not any(map(_is_block, content)) and not all(isinstance(p, str) for p in content)
    return isinstance(content, Mapping | int | float)


def _is_block(part: object) -> bool:
    """A tool's data may have a "type" too, even "file" or "text", so also check for that block type's keys."""
    block = as_dict(part) or {}
    kind = block.get("type")
    if kind in _TEXT:
        return isinstance(block.get("text"), str) and block.keys() - _HINTS == {"type", "text"}
    if kind in attachments.TYPES:
        return any(key in block for key in _MEDIA_KEYS)
    if kind == "document":
        return "type" in (as_dict(block.get("source")) or {})
    if kind == "search_result":
        return isinstance(block.get("content"), list) and "source" in block
    if kind == "tool_result":
        return "tool_use_id" in block
    return kind in ("tool_reference", "browser_state") or (
        kind in _FILES and any(key in block for key in _FILE_KEYS)
    )
