"""Arguments that keep their expressions until they are used, so that pages and scripts can print them too."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from drydock.db.errors import InvalidInputError
from drydock.engine.language.document import Block, Node
from drydock.engine.language.shell_text import Command
from drydock.engine.language.templates import Expression, Scope, Template, parse_template
from drydock.engine.language.values import VARIABLE_REFERENCE, check_variable


@dataclass(frozen=True)
class Written:
    """Each kind refuses, when it is made, what can never be used."""

    node: Node
    scope: Scope = field(default_factory=dict, repr=False)


class WrittenText(Written):
    def __post_init__(self) -> None:
        if not isinstance(self.node, str):
            raise InvalidInputError("It must be text.", "Put quotes around it.")

    @property
    def template(self) -> Template:
        return parse_template(str(self.node))

    def __str__(self) -> str:
        return self.template.show(self.scope)


class WrittenMapping(Written):
    example: ClassVar[str]

    def __post_init__(self) -> None:
        if not isinstance(self.node, Block) or any(isinstance(value, list | Block) for value in self.node.values()):
            raise InvalidInputError("It must be a mapping of names to text.", f"Write it like: {self.example}")

    @property
    def templates(self) -> Mapping[str, Template | None]:
        assert isinstance(self.node, Block)
        return {name: None if value is None else parse_template(str(value)) for name, value in self.node.items()}

    def __str__(self) -> str:
        return ", ".join(f"{name}: {each and each.show(self.scope)}" for name, each in self.templates.items())


@dataclass(frozen=True)
class Folder(WrittenText):
    """Where a command runs."""


@dataclass(frozen=True)
class Variables(WrittenMapping):
    """What a command gets in its environment. As in drydock.yaml, null removes one and ${NAME} copies another."""

    example = "{RAILS_ENV: production}"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.templates:
            check_variable(name)


def in_surroundings(command: Command, folder: Folder | None, variables: Variables | None) -> Command:
    """The command after lines that go to its folder and set its variables, so that it means the same in any shell."""
    # A probe's 1 would say that the command has not taken effect, so these lines fail with another code.
    pieces = ["CDPATH= cd -- ", *_one_word(folder.template), " || exit 126\n"] if folder else []
    for name, value in variables.templates.items() if variables else ():
        if value is None:
            pieces.append(f"unset {name}\n")
        elif len(value.pieces) == 1 and (reference := VARIABLE_REFERENCE.fullmatch(str(value.pieces[0]))):
            source = reference[1] or reference[2]
            pieces.append(f'(: "${{{source}?is not set}}") || exit 126\nexport {name}="${source}"\n')
        else:
            pieces += [f"export {name}=", *_one_word(value), "\n"]
    return replace(command, template=Template((*pieces, *command.template.pieces)))


def _one_word(template: Template) -> Iterator[str | Expression]:
    for piece in template.pieces:
        yield shlex.quote(piece) if isinstance(piece, str) else replace(piece, is_one_word=True)
