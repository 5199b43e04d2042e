"""Other views of a generation's chunks: plain text, and the JSON so far."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from llamabind.engine.replies.results import Chunk
from llamabind.errors import MalformedAnswerError

T = TypeVar("T")
_ALWAYS_PARSED = 2048  # characters; a longer answer is parsed again once it has grown by 1/32


class Chunks(Protocol):
    """A generation."""

    def __next__(self) -> Chunk: ...
    async def __anext__(self) -> Chunk: ...


class Stream(Generic[T]):
    """An iterator, for `for` and `async for`."""

    def __init__(self, generation: Chunks, feed: Callable[[str | None], list[T]]) -> None:
        """`feed` gets each chunk's text and then None, and gives one value or none."""
        self._generation, self._feed, self._ended = generation, feed, False

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        while not self._ended:
            for value in self._take(next(self._generation, None)):
                return value
        raise StopIteration

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        while not self._ended:
            for value in self._take(await anext(self._generation, None)):
                return value
        raise StopAsyncIteration

    def _take(self, chunk: Any) -> list[T]:
        self._ended = chunk is None
        return self._feed(chunk and chunk.text)


class PartialJson:
    """Parses an answer as it grows, in a total time that is linear in its length."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._length = self._parsed_length = 0
        self._latest: list[Any] = []

    def feed(self, text: str | None) -> list[Any]:
        from pydantic_core import from_json

        self._pieces.append(text or "")
        self._length += len(text or "")
        is_due = self._length <= _ALWAYS_PARSED or 32 * self._length >= 33 * self._parsed_length
        if text is not None and not (text and is_due):
            return []
        self._pieces, self._parsed_length = ["".join(self._pieces)], self._length
        try:
            value = from_json(self._pieces[0], allow_partial="trailing-strings")
        except ValueError:
            if text is None and self._length and not self._latest:
                raise MalformedAnswerError("The answer is not JSON. Give a schema.") from None
            return []
        # The parser leaves out a value that is cut at a bad place, such as `12.` or half an escape.
        if [value] == self._latest or _size([value]) < _size(self._latest):
            return []
        self._latest = [value]
        return [value]


def _size(value: Any) -> int:
    """How many values and characters it holds."""
    if isinstance(value, dict | list):
        return 1 + sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 1 + len(value) if isinstance(value, str) else 1
