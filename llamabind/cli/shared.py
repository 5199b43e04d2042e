"""Options and output that several commands have in common."""

import ipaddress
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO, TypeVar

import click

from llamabind.cli.text_files import read_option

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def _combine(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _cpu_experts(
    context: click.Context, option: click.Parameter, value: str | None
) -> bool | int | None:
    if value is None or value == "all":
        return True if value else None
    if not re.fullmatch("[0-9]{1,9}", value):
        raise click.BadParameter(f"{value!r} is not a number of layers.")
    return int(value)


def _mebibytes(context: click.Context, option: click.Parameter, value: int | None) -> int | None:
    return None if value is None else value << 20


def spell_out_flags(arguments: list[str]) -> list[str]:
    """Give a bare `--cpu-experts` its value, or click would take a MODEL that follows for it."""
    spelt = list(arguments)
    for index, (argument, following) in enumerate(
        zip(arguments, [*arguments[1:], ""], strict=False)
    ):
        if argument == "--":
            break
        if argument == "--cpu-experts" and not re.fullmatch(r"-?[0-9]+|all", following):
            spelt[index] += "=all"
    return spelt


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were on the command line. False is a flag left out, or `--speculate off`."""
    return {
        key: value
        for key, value in options.items()
        if value is not None and (value is not False or key == "speculate")
    }


model_options = _combine(
    click.option(
        "--device",
        default="auto",
        help="auto, cpu, cuda, vulkan or metal, with an optional :index.",
    ),
    click.option("--n-ctx", type=int, help="Tokens of context."),
    click.option("--threads", type=int, help="CPU threads."),
)
placement_options = _combine(
    model_options,
    click.option(
        "--gpu-layers", type=int, help="Layers on the GPU; -1 is all. By default, as many as fit."
    ),
    click.option("--kv-type", help="The cache's type: f16, or a smaller one such as q8_0."),
    click.option(
        "--cpu-experts",
        metavar="[LAYERS]",
        callback=_cpu_experts,
        help="Keep mixture-of-experts weights in RAM: all, or those of this many layers.",
    ),
)
engine_options = _combine(
    placement_options,
    click.option(
        "--speculate",
        callback=lambda context, option, name: False if name == "off" else name,
        help="off, ngram, mtp, or a smaller model to draft with. The default, auto, is ngram "
        "where that cannot change an answer.",
    ),
    click.option("--max-parallel", type=int, help="Requests that run at once."),
    click.option("--max-image-tokens", type=int, help="Scale each image down to this many tokens."),
    click.option(
        "--cache-ram",
        type=click.IntRange(0),
        metavar="MIB",
        callback=_mebibytes,
        help="RAM for prefixes that leave the context. By default, a quarter of what is free.",
    ),
    click.option("--cache-dir", metavar="FOLDER", help="Keep prefixes here, over restarts."),
    click.option(
        "--cache-disk",
        type=click.IntRange(0),
        metavar="MIB",
        callback=_mebibytes,
        help="The most that the folder may hold. The default is 16,384.",
    ),
    click.option(
        "--chat-template",
        metavar="FILE",
        callback=lambda context, option, name: name and read_option(name),
        help="A Jinja file to use in place of the model's template.",
    ),
)
projector_option = click.option(
    "--projector",
    metavar="SOURCE",
    help="The encoder for images and audio, in place of the model's own.",
)
sampling_options = _combine(
    click.option("-n", "--max-tokens", type=int, help="Stop after this many tokens."),
    click.option("--temperature", type=float, help="0 always picks the likeliest token."),
    click.option("--seed", type=int, help="Make sampling repeatable."),
)


_CONTROLS = {c: f"\\x{c:02x}" for c in (*range(32), *range(127, 160)) if chr(c) not in "\t\n"}


def shown(text: str, stream: TextIO | None) -> str:
    """A terminal would obey the control characters of a model's text, or of a file's metadata."""
    return text.replace("\r\n", "\n").translate(_CONTROLS) if stream and stream.isatty() else text


def write(text: str) -> None:
    """Print at once. A character that the terminal's encoding lacks becomes a question mark."""
    if sys.stdout is None:  # as under pythonw
        return
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(shown(text, sys.stdout).encode(encoding, "replace").decode(encoding))
    sys.stdout.flush()


def until_stopped(work: Callable[[], T]) -> T:
    """Run long work that writes files. SIGTERM or Ctrl-C ends it at once, and leaves no scratch file.

    It gets a thread of its own, since a signal's handler cannot run during a native call.
    """
    from llamabind.files import storage
    from llamabind.runtime import native

    def stop(number: int, frame: object) -> None:
        storage.abandon()
        os._exit(128 + number)

    if threading.current_thread() is not threading.main_thread():
        return work()
    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return native.interruptible(work, lambda: None)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
