"""`llamabind complete`."""

from typing import Any

import click

import llamabind as lb
from llamabind.cli.shared import MODEL_HELP, given, model_options, sampling_options, write


@click.command("complete", epilog=MODEL_HELP)
@click.argument("model")
@click.argument("prompt")
@click.option(
    "--parse-special/--no-parse-special",
    default=None,
    help="Read special tokens in PROMPT, such as <|im_start|>, as tokens, or keep them as "
    "text. By default they stay text, but a prompt that starts with one needs one of "
    "these flags.",
)
@sampling_options
@model_options
def command(
    model: str,
    prompt: str,
    parse_special: bool | None,
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    **engine: Any,
) -> None:
    """Continue a text, with no chat template.

    It streams the text that follows PROMPT. Decoding is greedy unless you give --temperature or
    --seed.
    """
    if temperature is None and seed is None:
        temperature = 0
    options: Any = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    if parse_special is not None:
        options["parse_special"] = parse_special
    with lb.Engine(model, max_parallel=1, projector=None, **given(engine)) as llm:
        with llm.generate(prompt, **options) as generation:
            for chunk in generation:
                write(chunk.text)
        result, max_length = generation.result(), llm.max_length
    write("\n")
    length = result.usage.prompt_tokens + result.usage.completion_tokens
    if result.finish_reason == "length" and length >= max_length:
        click.secho("[The context is full. See --n-ctx.]", err=True, dim=True)
