"""The interactive loop of `llamabind chat`, and its slash commands."""

import functools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

import llamabind as lb
from llamabind import checks
from llamabind.cli.conversation import Conversation
from llamabind.cli.shared import write
from llamabind.files.storage import cache_root

HELP = """\
/image FILE  Attach an image to the next message
/clear       Forget the conversation
/save FILE   Save the conversation to a file
/load FILE   Continue a saved conversation
/stats       Show or hide the speed
/bye         Exit (Ctrl-D also exits)
Ctrl-C clears the line, or stops an answer."""
_COMMAND = re.compile(r"/([a-z?]+)(?: +([^\n]*))?")


def converse(conversation: Conversation) -> None:
    read: Callable[[], str] = functools.partial(input, "> ")
    if sys.stdout.isatty():
        read = PromptSession[str]("> ", history=_history()).prompt
    click.echo("/help lists the commands.", err=True)
    while True:
        try:
            line = read().strip()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        try:
            if command := _COMMAND.fullmatch(line):
                if command[1] in ("bye", "exit", "quit"):
                    return
                click.echo(_run_command(conversation, command[1], command[2] or ""), err=True)
            elif line:
                conversation.answer(line, overflow="drop_oldest")
        except KeyboardInterrupt:
            write("\n")
        except (lb.InvalidInputError, lb.AnswerError, lb.ModelLoadError) as error:
            click.echo(f"Error: {error}", err=True)


def _history() -> History:
    path = cache_root() / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_APPEND | os.O_WRONLY, 0o600))
    except OSError:
        return InMemoryHistory()
    return FileHistory(str(path))


def _run_command(conversation: Conversation, name: str, argument: str) -> str:
    """Run a slash command, and return the message to show."""
    if name == "clear":
        conversation.clear()
        return "Cleared."
    if name == "stats":
        conversation.shows_speed = not conversation.shows_speed
        return f"The speed is {'shown' if conversation.shows_speed else 'hidden'}."
    if name not in ("image", "save", "load"):
        return HELP if name in ("help", "?") else f"There is no command /{name}. See /help."
    if not argument:
        return f"This command needs a file name: /{name} FILE."
    path = _path(argument)
    try:
        if name == "load":
            return f"Loaded {conversation.load(path)} messages."
        if name == "save":
            conversation.save(path)
            return f"Saved {path}."
    except OSError as error:
        return f"Error: {path}: {error.strerror or error}."
    conversation.attach(path)
    return "The image will be sent with your next message."


def _path(text: str) -> Path:
    """Remove the quotes or escapes that a terminal adds when a file is dragged onto it."""
    if len(text) > 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    elif os.sep == "/":
        text = re.sub(r"\\(.)", r"\1", text)
    return checks.path("The file", text)
