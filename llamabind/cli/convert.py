"""`llamabind convert`."""

import click

import llamabind as lb
from llamabind.cli.shared import until_stopped


@click.command("convert")
@click.argument("model")
@click.argument("output")
@click.option("-q", "--quantize", help="A type such as Q8_0, Q4_K_M or BF16. The default is F16.")
@click.option("--revision", help="A branch, tag or commit on the hub.")
def command(model: str, output: str, quantize: str | None, revision: str | None) -> None:
    """Write MODEL to OUTPUT as a GGUF file."""
    path = until_stopped(lambda: lb.convert(model, output, quantize=quantize, revision=revision))
    click.echo(click.format_filename(path))
