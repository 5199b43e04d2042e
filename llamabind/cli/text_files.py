"""Reading the text files that users give to commands."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import click

from llamabind.checks import MAX_TEXT_BYTES
from llamabind.errors import InvalidInputError

USE_ENCODING = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
_FILES_READ = "llamabind.files_read"

# A decoding error has no line number, so bad bytes become a character that no valid text has.
_BAD = "\udfff"
codecs.register_error("llamabind.mark", lambda error: (_BAD, error.end))


def lines(
    data: IO[bytes], name: object, encoding: str | None, advice: str, limit: int
) -> Iterator[str]:
    """The lines of a seekable file, with their line ends. A byte order mark overrides `encoding`."""
    marked = json.detect_encoding(data.read(4))
    encoding = encoding if encoding and marked == "utf-8" else marked
    data.seek(0)
    with io.TextIOWrapper(data, encoding, "llamabind.mark", newline="") as file:
        try:
            for number, text in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if _BAD in text:
                    kind = encoding.upper().removesuffix("-SIG")
                    raise InvalidInputError(f"Line {number} of {name} is not {kind} text. {advice}")
                if len(text) > limit:
                    raise InvalidInputError(
                        f"Line {number} of {name} is over the limit of {limit >> 20} MiB."
                    )
                yield text
        except UnicodeError as error:  # UTF-16 with no byte order mark
            raise InvalidInputError(f"{name} is not {encoding} text: {error}. {advice}") from None


def read(
    data: IO[bytes],
    name: object,
    encoding: str | None = None,
    advice: str = "Save it as UTF-8.",
    limit: int = MAX_TEXT_BYTES,
) -> str:
    """The whole text of a file or a pipe."""
    if len(content := data.read(limit + 1)) > limit:
        raise InvalidInputError(f"The size of {name} is over the limit of {limit >> 20} MiB.")
    return "".join(lines(io.BytesIO(content), name, encoding, advice, limit))


def read_option(name: str) -> str:
    """The text of a file that an option names. "-" is standard input."""
    click.get_current_context().meta.setdefault(_FILES_READ, []).append(Path(name))
    try:
        with click.open_file(name, "rb") as file:
            return read(file, name).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise click.BadParameter(f"Could not read {name}: {error.strerror}.") from None


def files_of_options() -> list[Path]:
    """The files that `read_option` has read for this command."""
    return list(click.get_current_context().meta.get(_FILES_READ, ()))


def _check_encoding(context: click.Context, option: click.Parameter, name: str | None) -> object:
    try:
        "".encode(name or "utf-8")
    except (LookupError, UnicodeError):
        raise click.BadParameter(f"{name} is not a text encoding.") from None
    return name


encoding_option = click.option(
    "--encoding",
    callback=_check_encoding,
    metavar="ENCODING",
    help="The input's encoding, such as cp1252, if it is not UTF-8 and has no byte order mark.",
)
