"""`--help`, and the reference page that is generated from it."""

import re
import shlex

import click
import pytest

from tests import cli_reference
from tests.cli.test_commands import run
from tests.support import SMOL

COMMANDS = cli_reference.commands()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_and_argument_is_explained(name):
    command = COMMANDS[name]
    for each in command.params:
        if isinstance(each, click.Option):
            assert each.help and (each.is_flag or each.metavar), each.name
        else:
            for word in re.findall("[A-Z]+", each.metavar or each.name.upper()):
                assert word in f"{command.help} {command.epilog}"


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_the_words_of_help(name):
    def words(text):
        text = re.sub(r"-h, --help .*", "", text)
        # Click adds notes such as [x>=0] or [required], and wraps lines at hyphens.
        return re.findall(r"\w+", re.sub(r"\[(default|required|\d*<?=?x[<>])[^]]*\]", "", text))

    printed = run(*name.split()[1:], "--help", prog_name="llamabind", terminal_width=80).stdout
    generated = cli_reference.help_text(name, COMMANDS[name])
    assert words(generated.replace("Options:", "")) == words(printed.replace("Options:", ""))


def test_a_stale_page_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr(cli_reference, "PAGE", tmp_path / "cli.md")
    cli_reference.run([])
    cli_reference.run(["--check"])
    monkeypatch.setattr(COMMANDS["llamabind chat"].params[-1], "help", "Something new.")
    with pytest.raises(SystemExit, match="make api"):
        cli_reference.run(["--check"])


def test_help_shows_a_command_to_try():
    [line] = re.findall(r"^ +llamabind chat (.*)", run("--help").stdout, re.M)
    parsed = COMMANDS["llamabind chat"].make_context("chat", shlex.split(line)).params
    assert (parsed["model"], parsed["prompt"]) == (SMOL, "Why is the sky blue?")
