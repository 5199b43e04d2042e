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
from llamabind.cli.shared import MODEL_HELP, spell_out_flags


class _Commands(click.Group):
    """The group of commands. It prints llamabind's errors as messages, with no traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, spell_out_flags(args))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except lb.Error as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:  # such as a full disk
            if error.errno == errno.EPIPE:  # click exits quietly on a closed pipe
                raise
            _drop_unwritten_output()
            raise click.ClickException(str(error)) from None


def _drop_unwritten_output() -> None:
    """Discard output that cannot be written, or Python would retry at exit and print a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(
    cls=_Commands, epilog=MODEL_HELP, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(
    lb.__version__, prog_name="llamabind", help="Show llamabind's version and exit."
)
@click.option("-v", "--verbose", is_flag=True, help="Show llama.cpp's log.")
def main(verbose: bool) -> None:
    """Run GGUF language models through llama.cpp.

    To try it, download a small model and ask it a question:

    \b
      llamabind chat HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"

    Run `llamabind COMMAND --help` to see a command's options.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # as under pythonw
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    logger, handler = logging.getLogger("llamabind"), logging.StreamHandler()
    if verbose:
        logger.setLevel(logging.INFO)
    else:  # show only llamabind's own warnings, such as that some layers did not fit on the GPU
        handler.addFilter(lambda record: record.name != "llamabind.native")
    logger.addHandler(handler)
    click.get_current_context().call_on_close(lambda: logger.removeHandler(handler))


for _module in (batch, bench, chat, complete, convert, doctor, inspect, rpc_worker, serve):
    main.add_command(_module.command)
for _command in (stored.pull, stored.list_, stored.remove):
    main.add_command(_command)
