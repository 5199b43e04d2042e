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

MODEL_HELP = (
    "MODEL is a GGUF file, a folder of safetensors, a Hugging Face repository (owner/repo, or "
    "owner/repo:Q4_K_M to choose a quantization), or a model in Ollama's store (ollama://name:tag)."
)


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
        raise click.BadParameter(f"{value!r} is not a number of layers. Give a number, or all.")
    return int(value)


def _mebibytes(context: click.Context, option: click.Parameter, value: int | None) -> int | None:
    return None if value is None else value << 20


def spell_out_flags(arguments: list[str]) -> list[str]:
    """Give a bare `--cpu-experts` a value, so that click does not read a following MODEL as one."""
    expanded = list(arguments)
    for index, (argument, following) in enumerate(
        zip(arguments, [*arguments[1:], ""], strict=False)
    ):
        if argument == "--":
            break
        if argument == "--cpu-experts" and not re.fullmatch(r"-?[0-9]+|all", following):
            expanded[index] += "=all"
    return expanded


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user gave. False means an absent flag, except for `--speculate off`."""
    return {
        key: value
        for key, value in options.items()
        if value is not None and (value is not False or key == "speculate")
    }


model_options = _combine(
    click.option(
        "--device",
        default="auto",
        metavar="DEVICE",
        show_default=True,
        help="Where the model runs: auto, cpu, cuda, vulkan or metal. Add an index to choose one"
        " GPU, as in cuda:1.",
    ),
    click.option(
        "--n-ctx",
        type=int,
        metavar="TOKENS",
        help="The size of the KV cache, which all requests share. The default is the model's "
        "trained length, up to 8,192 on a CPU.",
    ),
    click.option(
        "--threads",
        type=int,
        metavar="N",
        help="The number of CPU threads. The default is the number of physical cores that the "
        "process may use.",
    ),
)
placement_options = _combine(
    model_options,
    click.option(
        "--gpu-layers",
        type=int,
        metavar="N",
        help="The number of layers to put on the GPU, or -1 for all. The default is as many as "
        "fit.",
    ),
    click.option(
        "--kv-type",
        metavar="TYPE",
        help="The data type of the KV cache: f16 (the default), or a smaller one such as q8_0.",
    ),
    click.option(
        "--cpu-experts",
        metavar="[LAYERS]",
        callback=_cpu_experts,
        help="Keep the experts of a mixture-of-experts model in RAM: those of this many layers, "
        "or all of them if no number is given.",
    ),
)
engine_options = _combine(
    placement_options,
    click.option(
        "--speculate",
        callback=lambda context, option, name: False if name == "off" else name,
        metavar="METHOD",
        help="The method of speculative decoding: off, ngram, mtp, or a smaller model to draft "
        "with. The default, auto, uses ngram where that cannot change an answer.",
    ),
    click.option(
        "--max-parallel",
        type=int,
        metavar="N",
        help="The number of requests that run at once. The default is at most 32, and depends on"
        " the model and the device.",
    ),
    click.option(
        "--max-image-tokens",
        type=int,
        metavar="TOKENS",
        help="Scale each image down to at most this many tokens.",
    ),
    click.option(
        "--cache-ram",
        type=click.IntRange(0),
        metavar="MIB",
        callback=_mebibytes,
        help="The RAM for cached prefixes that are evicted from the KV cache. The default is a "
        "quarter of the free RAM, up to 8,192 MiB.",
    ),
    click.option(
        "--cache-dir",
        metavar="FOLDER",
        help="Store cached prefixes in this folder, so that they survive a restart.",
    ),
    click.option(
        "--cache-disk",
        type=click.IntRange(0),
        metavar="MIB",
        callback=_mebibytes,
        help="The size limit of the prefixes in --cache-dir. The default is 16,384 MiB.",
    ),
    click.option(
        "--chat-template",
        metavar="FILE",
        callback=lambda context, option, name: name and read_option(name),
        help="A Jinja file to use in place of the model's chat template.",
    ),
)
projector_option = click.option(
    "--projector",
    metavar="SOURCE",
    help="The projector (mmproj) for images and audio, in place of the model's own.",
)
sampling_options = _combine(
    click.option(
        "-n",
        "--max-tokens",
        type=int,
        metavar="TOKENS",
        help="Stop after generating this many tokens.",
    ),
    click.option(
        "--temperature",
        type=float,
        metavar="NUMBER",
        help="The sampling temperature. 0 always picks the likeliest token.",
    ),
    click.option(
        "--seed", type=int, metavar="N", help="The random seed, which makes sampling repeatable."
    ),
)


_CONTROLS = {c: f"\\x{c:02x}" for c in (*range(32), *range(127, 160)) if chr(c) not in "\t\n"}


def shown(text: str, stream: TextIO | None) -> str:
    """Escape control characters in a model's text or metadata, which a terminal would obey."""
    return text.replace("\r\n", "\n").translate(_CONTROLS) if stream and stream.isatty() else text


def write(text: str) -> None:
    """Print and flush. A character that the terminal's encoding lacks becomes a question mark."""
    if sys.stdout is None:  # as under pythonw
        return
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(shown(text, sys.stdout).encode(encoding, "replace").decode(encoding))
    sys.stdout.flush()


def until_stopped(work: Callable[[], T]) -> T:
    """Run long work that writes files. SIGTERM or Ctrl-C ends it at once, and leaves no scratch file.

    The work runs in another thread, because a signal handler cannot run during a native call.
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
