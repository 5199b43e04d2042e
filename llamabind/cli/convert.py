"""`llamabind convert`."""

import click

import llamabind as lb
from llamabind.cli.shared import MODEL_HELP, until_stopped


@click.command("convert", epilog=MODEL_HELP)
@click.argument("model")
@click.argument("output")
@click.option(
    "-q",
    "--quantize",
    metavar="TYPE",
    help="The type of the weights, such as Q8_0, Q4_K_M or BF16. The default is F16.",
)
@click.option(
    "--revision",
    metavar="REVISION",
    help="The branch, tag or commit of the Hugging Face repository.",
)
def command(model: str, output: str, quantize: str | None, revision: str | None) -> None:
    """Convert or quantize a model to a GGUF file.

    OUTPUT is the file to write. MODEL must be safetensors, or a GGUF with 16-bit or 32-bit weights.
    A vision model's projector is written beside OUTPUT, with "mmproj-" before its name.
    """
    path = until_stopped(lambda: lb.convert(model, output, quantize=quantize, revision=revision))
    click.echo(click.format_filename(path))
