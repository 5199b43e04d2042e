"""`llamabind chat`."""

import contextlib
import sys
from typing import Any

import click

import llamabind as lb
from llamabind.checks import MAX_TEXT_BYTES
from llamabind.cli.shared import engine_options, given, projector_option, sampling_options, write


@click.command("chat")
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("-s", "--system", help="A system message.")
@sampling_options
@engine_options
@projector_option
def command(
    model: str,
    prompt: str | None,
    system: str | None,
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    **engine: Any,
) -> None:
    """Answer PROMPT, or start a conversation without one.

    Text from a pipe or a file is the prompt, or follows PROMPT.
    """
    messages = [{"role": "system", "content": system}] if system else []
    options: Any = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    text = "\n\n".join(filter(None, [prompt, _piped()]))
    if not text and (prompt is not None or not sys.stdin.isatty()):
        raise click.UsageError("The prompt is empty.")
    with lb.Engine(model, **given(engine)) as llm:
        if text:
            _show(llm.chat([*messages, {"role": "user", "content": text}], **options))
        else:
            _converse(llm, messages, options)


def _piped() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
    try:
        return data.decode(
            "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        ).strip()
    except UnicodeDecodeError:
        raise click.UsageError("The input is not UTF-8 text.") from None


def _show(generation: "lb.Generation") -> "lb.Result":
    """The answer goes to stdout, and the reasoning to stderr."""
    with generation:
        for chunk in generation:
            if chunk.reasoning:
                click.secho(chunk.reasoning, nl=False, err=True, dim=True)
            write(chunk.text)
    write("\n")
    return generation.result()


def _converse(llm: "lb.Engine", messages: list[Any], options: Any) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives input() editing and history
    click.echo("Ctrl-C stops an answer. Ctrl-D leaves.", err=True)
    while True:
        try:
            line = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            return write("\n")
        if not line:
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, _show(llm.chat(asked, overflow="drop_oldest", **options)).message]
        except KeyboardInterrupt:
            write("\n")
        except lb.ContextOverflowError as error:
            click.echo(f"Error: {error}", err=True)
