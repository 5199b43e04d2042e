"""Generates docs/cli.md. `make api` writes the page, and `make lint` runs this with --check.

The text is that of `--help`. The layout is done here, because click's own depends on its version.
"""

import inspect
import sys
import textwrap
from pathlib import Path

import click

from llamabind.cli import main

PAGE = Path(__file__).parents[1] / "docs" / "cli.md"
WIDTH, HELP_COLUMN = 100, 30
INTRODUCTION = """\
# Command-line reference

<!-- `make api` generates this page from the help text in llamabind/cli. Edit the text there. -->

This page lists every command and flag, with the text that `--help` prints.
[The command line](commands.md) explains `chat` and `batch`, and [the HTTP server](server.md) explains `serve`.
"""


def commands():
    """Each command, by the words that a user types to run it."""
    subcommands = {f"llamabind {name}": command for name, command in sorted(main.commands.items())}
    return {"llamabind": main} | subcommands


def wrap(text, first="  ", rest="  "):
    return textwrap.fill(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def paragraphs(text):
    """A paragraph that starts with a backspace character is not wrapped, as in click."""
    return [
        textwrap.indent(part[2:], "  ") if part.startswith("\b\n") else wrap(part)
        for part in inspect.cleandoc(text or "").split("\n\n")
        if part
    ]


def usage(name, command):
    words = ["Usage:", name, "[OPTIONS]"]
    for argument in command.params:
        if isinstance(argument, click.Argument):
            word = argument.metavar or argument.name.upper()
            words.append(word if argument.required else f"[{word}]")
    return " ".join(words) + (" COMMAND [ARGS]..." if command is main else "")


def describe(option):
    flags = " / ".join([", ".join(option.opts), *option.secondary_opts])
    label = f"  {flags}" if option.is_flag else f"  {flags} {option.metavar}"
    text = f"{option.help}  [default: {option.default}]" if option.show_default else option.help
    indent = " " * HELP_COLUMN
    if len(label) + 2 > HELP_COLUMN:
        return f"{label}\n{wrap(text, indent, indent)}"
    return wrap(text, label.ljust(HELP_COLUMN), indent)


def help_text(name, command):
    parts = [usage(name, command), *paragraphs(command.help)]
    if options := [each for each in command.params if isinstance(each, click.Option)]:
        parts.append("\n".join(["Options:", *map(describe, options)]))
    if command is main:
        rows = [
            f"  {word:<12}{each.help.splitlines()[0]}"
            for word, each in sorted(main.commands.items())
        ]
        parts.append("\n".join(["Commands:", *rows]))
    return "\n\n".join([*parts, *paragraphs(command.epilog)])


def page():
    return INTRODUCTION + "".join(
        f"\n## {name}\n\n```text\n{help_text(name, command)}\n```\n"
        for name, command in commands().items()
    )


def run(arguments):
    if "--check" not in arguments:
        PAGE.write_text(page(), "utf-8", newline="\n")
    elif PAGE.read_text("utf-8") != page():
        sys.exit("docs/cli.md no longer matches --help. Run `make api` to update it.")


if __name__ == "__main__":
    run(sys.argv[1:])
