"""`llamabind chat`."""

import sys
from pathlib import Path
from typing import Any

import click

import llamabind as lb
from llamabind.cli import text_files
from llamabind.cli.conversation import Conversation
from llamabind.cli.shared import (
    MODEL_HELP,
    engine_options,
    given,
    projector_option,
    sampling_options,
)


@click.command("chat", epilog=MODEL_HELP)
@click.argument("model")
@click.argument("prompt", required=False)
@click.option(
    "-s", "--system", metavar="TEXT", help="A system message to start the conversation with."
)
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Attach an image to the first message. Repeat it for more images.",
)
@click.option("--stats", is_flag=True, help="Show the speed after each answer.")
@text_files.encoding_option
@sampling_options
@engine_options
@projector_option
def command(
    model: str,
    prompt: str | None,
    system: str | None,
    images: tuple[Path, ...],
    stats: bool,
    encoding: str | None,
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    **engine: Any,
) -> None:
    """Answer one prompt, or chat in the terminal.

    With PROMPT, it prints one answer and exits. Without it, it starts a conversation.
    Text on standard input is added after PROMPT, or is the whole prompt if there is no PROMPT.
    """
    options: Any = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    text = "\n\n".join(filter(None, [prompt, _piped(encoding)]))
    if not text and (prompt is not None or not sys.stdin.isatty()):
        raise click.UsageError("The prompt is empty. Give it as an argument or on standard input.")
    with lb.Engine(model, **given(engine)) as llm:
        conversation = Conversation(llm, system, options, stats)
        for image in images:
            conversation.attach(image)
        if text:
            conversation.answer(text)
        else:
            from llamabind.cli.terminal import converse  # slow to import

            converse(conversation)


def _piped(encoding: str | None) -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    return text_files.read(sys.stdin.buffer, "the input", encoding, text_files.USE_ENCODING).strip()
