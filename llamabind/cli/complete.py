"""`llamabind complete`."""

import click

import llamabind as lb
from llamabind.cli.shared import model_options, sampling_options, write
from llamabind.samplers import Dist, MinP, Temperature, TopK, TopP


@click.command("complete")
@click.argument("model")
@click.argument("prompt")
@sampling_options
@model_options
def command(
    model: str,
    prompt: str,
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    device: str,
    n_ctx: int | None,
    threads: int | None,
) -> None:
    """Stream what follows PROMPT, with no chat template.

    It picks the likeliest token unless given --temperature or --seed.
    """
    if temperature is None:
        temperature = 0 if seed is None else 0.8
    steps = TopK(40), TopP(0.95), MinP(0.05), Temperature(temperature), Dist(seed)
    with lb.Model(model, device=device) as loaded:
        context = loaded.context(n_ctx=n_ctx, threads=threads)
        for text in context.stream(prompt, sampler=loaded.sampler(*steps), max_tokens=max_tokens):
            write(text)
    write("\n")
