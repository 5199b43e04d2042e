"""The `llamabind` command."""

import logging
from typing import Any

import click

import llamabind as lb
from llamabind.cli import batch, chat, complete, convert, doctor, inspect, rpc_worker, serve


class _Commands(click.Group):
    """The group of commands, which shows our errors as messages."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except lb.Error as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(lb.__version__, prog_name="llamabind")
@click.option("-v", "--verbose", is_flag=True, help="Show llama.cpp's log.")
def main(verbose: bool) -> None:
    """Run GGUF language models through llama.cpp.

    MODEL is a GGUF file, a folder of safetensors, or a hub name: owner/repo[:Q4_K_M].
    """
    if verbose:
        logger = logging.getLogger("llamabind")
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)


for _module in (batch, chat, complete, convert, doctor, inspect, rpc_worker, serve):
    main.add_command(_module.command)
