"""Reference pages, made from the code that they describe."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import postgast
import typer

from drydock.bundled import SQL
from drydock.engine.actions.registry import BUILT_IN, known_actions
from drydock.engine.language import notifications
from drydock.engine.language.arguments import arguments_of
from drydock.render.markup import MARKDOWN

_SHARED_OPTIONS = ("--dsn", "--env")
_COMMENT = re.compile(r"comment on (function|procedure|table|view|column) ([\w.]+)")
_FUNCTION = re.compile(
    r"^create or replace (?:function|procedure) (([\w.]+)\(.*?)\s+language\s", re.DOTALL | re.MULTILINE
)
_PURPOSES = {
    "Stop and restart claiming": "record set_enabled set_paused restore",
    "Replace workers": "deprecate drain deploy retire reinstate confirm",
    "Check that jobs have workers": "check_kinds confirm_kinds check_neighbours check_served",
    "Try out a new version": "admit set_share make_room prove",
    "Move, requeue or wait for jobs": (
        "move_jobs rescue_jobs take_back_jobs replay_jobs await_backlog close_shard await_shard"
    ),
    "Run your own commands, requests and SQL": "shell http sleep sql wait assert",
    "Ask a person": "approve manual",
    "Change a schema": "migrate backfill await_contract check_schemas",
}


def actions_page(*, is_copy: bool = False) -> str:
    """The copy is for Drydock's repository. It links to the manual, and leaves out other packages' actions."""
    actions = {
        name: (inspect.getdoc(action) or "", list(arguments_of(action).values()))
        for name, action in (BUILT_IN if is_copy else known_actions()).items()
    }
    purposes = {purpose: names.split() for purpose, names in _PURPOSES.items()}
    if others := [name for name in actions if not any(name in names for names in purposes.values())]:
        purposes["Do something else"] = others
    return MARKDOWN.get_template("actions.md.j2").render(
        actions=actions, purposes=purposes, notification_keys=notifications.KEYS, is_copy=is_copy
    )


def commands_page(app: typer.Typer) -> str:
    shared: dict[str, object] = {}
    commands = list(_commands(typer.main.get_command(app), (), shared))
    return MARKDOWN.get_template("commands.md.j2").render(commands=commands, shared=shared.values())


def _commands(group: Any, path: tuple[str, ...], shared: dict[str, object]) -> Iterator[dict[str, object]]:
    for name, command in ((name, each) for name, each in group.commands.items() if not each.hidden):
        words = (*path, name)
        context = typer.Context(command)
        options = []
        for param in (param for param in command.params if not getattr(param, "hidden", False)):
            if param.opts[0] in _SHARED_OPTIONS:
                shared.setdefault(param.opts[0], _option(param, context))
            else:
                options.append(_option(param, context))
        is_group = hasattr(command, "commands")
        usage = "" if is_group else " ".join(("drydock", *words, *command.collect_usage_pieces(context)))
        about = inspect.cleandoc(command.help or command.short_help or "")
        yield {"name": " ".join(words), "depth": len(words), "help": about, "usage": usage, "options": options}
        if is_group:
            yield from _commands(command, words, shared)


def _option(param: Any, context: typer.Context) -> dict[str, object]:
    spelling, _ = param.get_help_record(context)
    default = None if param.default is False or callable(param.default) else param.default
    variable = f" Also from `{param.envvar}`." if param.envvar else ""
    return {"spelling": spelling, "default": default, "help": (param.help or "") + variable}


@dataclass
class _SqlObject:
    name: str
    comment: str
    signature: str = ""
    columns: dict[str, str] = field(default_factory=dict)


def sql_page() -> str:
    groups: dict[str, list[_SqlObject]] = {}
    named: dict[str, _SqlObject] = {}
    for path in sorted(SQL.glob("*/*/*.sql"), key=lambda path: (path.parts[-3] != "queue", path)):
        source = path.read_text("utf-8")
        signatures = {name: signature for signature, name in _FUNCTION.findall(source)}
        for kind, name, comment in _comments(source):
            owner, _, last = name.rpartition(".")
            if kind == "column" and owner in named:
                named[owner].columns[last] = comment
            elif kind != "column" and not last.startswith("_") and not comment.startswith("Internal"):
                subject = f"{kind}s" if kind in ("table", "view") else path.stem.lstrip("0123456789_").replace("_", " ")
                named[name] = _SqlObject(last, comment, signatures.get(name, ""))
                groups.setdefault(f"{owner}: {subject}", []).append(named[name])
    return MARKDOWN.get_template("sql.md.j2").render(groups=groups)


def _comments(source: str) -> Iterator[tuple[str, str, str]]:
    encoded = source.encode()
    for parsed in postgast.parse(source).stmts:
        text = encoded[parsed.stmt_location :][: parsed.stmt_len or None].decode()
        if parsed.stmt.HasField("comment_stmt") and (found := _COMMENT.search(text)):
            yield found[1], found[2], parsed.stmt.comment_stmt.comment
