"""Options and output that several commands have in common."""

import ipaddress
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def _combine(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


model_options = _combine(
    click.option(
        "--device",
        default="auto",
        help="auto, cpu, cuda, vulkan or metal, with an optional :index.",
    ),
    click.option("--n-ctx", type=int, help="Tokens of context."),
    click.option("--threads", type=int, help="CPU threads."),
)
engine_options = _combine(
    model_options,
    click.option("--speculate", help="ngram, mtp, or a smaller model to draft with."),
    click.option("--max-parallel", type=int, help="Requests that run at once."),
    click.option(
        "--chat-template",
        type=click.File(encoding="utf-8-sig", errors="replace"),
        callback=lambda context, option, file: file and file.read(),
        help="A Jinja file to use in place of the model's template.",
    ),
)
sampling_options = _combine(
    click.option("-n", "--max-tokens", type=int, help="Stop after this many tokens."),
    click.option("--temperature", type=float, help="0 always picks the likeliest token."),
    click.option("--seed", type=int, help="Make sampling repeatable."),
)


def write(text: str) -> None:
    """Print at once. A character that the terminal's encoding lacks becomes a question mark."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
    sys.stdout.flush()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
