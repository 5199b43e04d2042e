"""The `llamabind` command."""

import errno
import logging
import os
import sys
from typing import Any

import click

import llamabind as lb
from llamabind.cli import bench, chat, complete, convert, doctor, inspect, rpc_worker, serve, stored
from llamabind.cli.batch import command as batch
from llamabind.cli.shared import spell_out_flags


class _Commands(click.Group):
    """The group of commands, which shows our errors as messages."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, spell_out_flags(args))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except lb.Error as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:  # such as a full disk
            if error.errno == errno.EPIPE:  # click ends quietly
                raise
            _drop_unwritten_output()
            raise click.ClickException(str(error)) from None


def _drop_unwritten_output() -> None:
    """Or Python would try again at exit, and print a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(lb.__version__, prog_name="llamabind")
@click.option("-v", "--verbose", is_flag=True, help="Show llama.cpp's log.")
def main(verbose: bool) -> None:
    """Run GGUF language models through llama.cpp.

    MODEL is a GGUF file, a folder of safetensors, a hub name (owner/repo[:Q4_K_M]) or ollama://name:tag.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # as under pythonw
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    logger, handler = logging.getLogger("llamabind"), logging.StreamHandler()
    if verbose:
        logger.setLevel(logging.INFO)
    else:  # our own warnings, such as that layers went to RAM
        handler.addFilter(lambda record: record.name != "llamabind.native")
    logger.addHandler(handler)
    click.get_current_context().call_on_close(lambda: logger.removeHandler(handler))


for _module in (batch, bench, chat, complete, convert, doctor, inspect, rpc_worker, serve):
    main.add_command(_module.command)
for _command in (stored.pull, stored.list_, stored.remove):
    main.add_command(_command)
