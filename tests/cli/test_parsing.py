"""Rules that hold for every command, checked by walking all of them."""

import re

import pytest
import typer
from typer.core import TyperOption
from typer.testing import CliRunner

from drydock.cli.main import build_app
from drydock.db.errors import InvalidInputError

APP = build_app()


def walk(command, path=()):
    yield path, command
    for name, below in getattr(command, "commands", {}).items():
        yield from walk(below, (*path, name))


COMMANDS = dict(walk(typer.main.get_command(APP)))
every_command = pytest.mark.parametrize("path", COMMANDS, ids=" ".join)


@every_command
def test_a_repeated_option_counts_every_time_or_is_refused(path):
    command = COMMANDS[path]
    for option in (each for each in command.params if isinstance(each, TyperOption)):
        name = option.opts[0]
        if option.is_flag and not option.secondary_opts:
            continue
        words = [name, *option.secondary_opts] if option.is_flag else [name, "1", f"{name}=2"]
        if option.multiple:
            assert command.make_parser(typer.Context(command)).parse_args(words)[0][option.name] == ["1", "2"]
        else:
            with pytest.raises(InvalidInputError, match=f"{name}.* was given 2 times"):
                command.make_context(" ".join(path), words)


@every_command
def test_help_is_free_of_python_s_types_and_explains_everything(path):
    shown = CliRunner().invoke(APP, [*path, "--help"]).output
    assert "Usage:" in shown
    assert not re.findall(r"<[a-z].*>|(?<!\$)\{[A-Z].*\}|\[\[|\.\.\.\]\.\.\.", shown)
    assert [each.name for each in COMMANDS[path].params if not each.help] == []


@pytest.mark.parametrize(
    "words",
    [
        "install --env t1 --env t2",
        "install --sql --since drydock=1,drydock=2",
        "queue settings max_history=1 max_history=2",
        "run update-workers -y -p function=a -p deploy=true -p version=1 -p version=2",
        "render update-workers --format sql -p version=1 -p version=2",
        "rehearse update-workers -p version=1 -p version=2",
    ],
)
def test_the_command_refuses_a_repeat_before_it_connects(cli, words):
    assert "Give it once" in cli(*words.split(), expect=2).stderr


@pytest.mark.parametrize(("command", "words"), [("rehearse", "runs_in_rehearsal"), ("supervise", "rounds")])
def test_help_names_the_exception_to_its_rule(cli, command, words):
    assert words in cli(command, "--help").stdout
