"""`llamabind inspect`."""

import dataclasses
import json
from typing import Any

import click

import llamabind as lb
from llamabind.cli.shared import MODEL_HELP, write


@click.command("inspect", epilog=MODEL_HELP)
@click.argument("model")
@click.option(
    "--n-ctx", type=int, metavar="TOKENS", help="The context size to estimate memory for."
)
@click.option(
    "--kv-type",
    default="f16",
    metavar="TYPE",
    show_default=True,
    help="The data type of the KV cache to estimate memory for.",
)
@click.option(
    "--device",
    default="cpu",
    metavar="DEVICE",
    show_default=True,
    help="The device to estimate memory for.",
)
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print everything as JSON, including the metadata, the tensors and the chat template.",
)
def command(model: str, n_ctx: int | None, kv_type: Any, device: str, as_json: bool) -> None:
    """Describe a model and estimate the memory that it needs.

    It does not load the weights.
    """
    info = lb.inspect(model)
    memory = None
    try:
        memory = lb.estimate(model, n_ctx=n_ctx, kv_type=kv_type, device=device)
    except lb.Error as error:  # a projector, an adapter or an unknown architecture
        if n_ctx is not None or kv_type != "f16" or device != "cpu":
            raise
        click.echo(f"No memory estimate: {error}", err=True)
    if as_json:
        everything = dataclasses.asdict(info) | {"memory": memory and dataclasses.asdict(memory)}
        return write(json.dumps(everything, indent=2, default=str) + "\n")
    rows = {
        "file": click.format_filename(info.path),
        "architecture": ascii(info.architecture)[1:-1],
        "parameters": f"{info.parameters:,} in {len(info.tensors)} tensors",
        "quantization": f"{info.quantization}, {info.size >> 20:,} MiB",
        "trained length": ascii(info.n_ctx_train),
        "chat template": "yes" if info.chat_template else "no",
    }
    for name, part in memory.devices.items() if memory else ():
        sizes = (size >> 20 for size in (part.total, part.weights, part.kv_cache, part.compute))
        rows[f"memory, {name}"] = "{:,} MiB: weights {:,}, KV cache {:,}, compute {:,}".format(
            *sizes
        )
    return write("".join(f"{label:<16}{value}\n" for label, value in rows.items()))
