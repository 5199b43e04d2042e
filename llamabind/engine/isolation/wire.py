"""The messages between parent and child: JSON frames that can hold only the classes listed here."""

import base64
import dataclasses
import json
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from llamabind import errors, samplers
from llamabind.backend.settings import RopeScaling
from llamabind.chat.prompt.attachments import Attachment
from llamabind.engine.replies import results
from llamabind.engine.requests.options import Options
from llamabind.engine.requests.request import Request
from llamabind.errors import InvalidInputError, NativeError

MAX_FRAME_BYTES = 1 << 30
# This marks the start of the child's frames, since its interpreter may print while it starts.
GREETING = b"\0llamabind frames follow\0\n"
_CANDIDATES = [*vars(results).values(), *vars(samplers).values(), Options, Request, RopeScaling]
_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in _CANDIDATES
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind is not samplers.Custom
}
_ERRORS: dict[str, Any] = {
    name: kind for name, kind in vars(errors).items() if name.endswith("Error")
}
_ERRORS["TypeError"] = TypeError


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, tuple):
        return {"Attachment" if isinstance(value, Attachment) else "tuple": _encode(list(value))}
    if isinstance(value, frozenset):
        return {"frozenset": _encode(list(value))}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, os.PathLike):
        return {"Path": os.path.abspath(os.path.expanduser(os.fsdecode(value)))}
    name = type(value).__name__
    if isinstance(value, BaseException):
        known = [kind.__name__ for kind in type(value).__mro__ if kind in _ERRORS.values()]
        numbers = [(key, item) for key, item in vars(value).items() if type(item) is int]
        return {"error": [known[0], str(value), numbers] if known else ["NativeError", repr(value)]}
    if _CLASSES.get(name) is type(value):
        return {name: [_encode(getattr(value, field.name)) for field in dataclasses.fields(value)]}
    raise InvalidInputError(
        f"A {name} cannot be sent to another process. Leave it out, or use an Engine in this process."
    )


def _rebuild(tagged: dict[str, Any]) -> Any:
    [(tag, value)] = tagged.items()
    if tag == "error":
        error = _ERRORS[value[0]](value[1])
        vars(error).update(*value[2:])
        return error
    if tag == "Attachment":
        return Attachment(*value)
    simple: Any = {kind.__name__: kind for kind in (tuple, frozenset, dict, Path)}
    simple["bytes"] = base64.b64decode
    return simple[tag](value) if tag in simple else _CLASSES[tag](*value)


def frame(*message: Any) -> bytes:
    body = json.dumps(_encode(list(message)), separators=(",", ":")).encode()
    if len(body) > MAX_FRAME_BYTES:
        raise InvalidInputError(f"The request is over the limit of {MAX_FRAME_BYTES >> 30} GiB.")
    return struct.pack("<I", len(body)) + body


def read(pipe: IO[bytes]) -> list[Any] | None:
    """The next message, or None at the end of the pipe."""
    if len(head := pipe.read(4)) < 4:
        return None
    [size] = struct.unpack("<I", head)
    if size > MAX_FRAME_BYTES:
        raise NativeError(f"A message of {size} bytes is over the limit.")
    if len(body := pipe.read(size)) < size:
        return None
    try:
        return list(json.loads(body, object_hook=_rebuild))
    except (ValueError, TypeError, LookupError, RecursionError, OverflowError) as error:
        raise NativeError(f"A message between the processes is malformed: {error!r}") from None
