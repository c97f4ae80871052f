"""Splits a file at its up and down markers, and refuses a line that may be a marker which nobody here knows."""

import re
from bisect import bisect
from dataclasses import dataclass

from drydock.db.errors import InvalidInputError
from drydock.migrate.reading.layouts import Layout, Role, find, find_all, line_of
from drydock.migrate.reading.lexer import Comment, Statement, split
from drydock.migrate.reading.tools import LAYOUTS

_DOWN = (
    r"downs?|downgrade|teardown|undo|unapply|roll(?:ed|ing)?\W?back|backout|revert|reverse|reversal|backwards?"
    r"|drop\W+below"
)
_UP = r"ups?|upgrade|do|forwards?"
_PADDING = (
    "migrat[a-z]*|scripts?|section|sql|steps?|part|statements?|changes?|begin|start|here|below|the|this|to|db|line"
    "|file|for|of|only|manual(?:ly)?|create above|instructions|plan|commands?|quer(?:y|ies)|optional|if|when|in|case"
    "|you|your|need(?:ed)?|run|following|is|executed|goes|should|anything|add|write|tear|up|v"
    "|logic|procedure|code|block|emergency|everything|above|def|end up"
    "|goose|dbmate|rambler|pgroll|sqitch"
)
_HEADING = r"\A\W*(\S+[._-]down\.sql|migration\b.*\(down\)|(running )?downgrade \w+ -> ?\w*)\W*\Z"
_ONLY_PROSE = (
    r"\b(round|break|broken|scale|lock|drill|narrow|shut|slow|cut|trim|thumbs|drop|count|push|mark|top)(s|ed|ing)?.down"
    r"|(rollback|revert|undo) *[:-] *(none|n/a|impossible|irreversible|not (possible|needed|required)|see \S+\.sql)"
)
_OBJECT = r"(?:table|column|index|view|type|function|schema|constraint) (?:if (?:not )?exists )?(?:\S+ \. )?(\S+)"
_TOOLS = {
    r"//\s*@undo": "MyBatis or dbdeploy", "!downs": "Play", "micrate": "micrate", "drop below": "tern",
    "down migration": "node-pg-migrate", "goose": "goose", "migrate:": "dbmate",
}  # fmt: skip


@dataclass(frozen=True)
class Half:
    text: str
    first_line: int = 1


def halves(file: str, text: str) -> tuple[Half | None, Half | None]:
    """The up half and the down half. What stands above the up marker, such as a directive, belongs to the up half."""
    marked = [(layout, *found) for layout in LAYOUTS if any(found := _markers(layout, text))]
    # Beside a tool's own markers, a plain comment is only that, or is refused as a stray marker.
    marked = [each for each in marked if not _is_plain(each[0])] or marked
    ups = sorted((marker for _, own, _ in marked for marker in own), key=line_of)
    downs = sorted((marker for _, _, own in marked for marker in own), key=line_of)
    for direction, markers in (("up", ups), ("down", downs)):
        if len(markers) > 1:
            place = f"{file}:{line_of(markers[1])}"
            raise InvalidInputError(f"{place}: a second {direction} marker.", "Give it a file of its own.")
    if not downs:
        return Half(text), None
    layout, start = marked[0][0], downs[0].start()
    down = Half(text[start:], line_of(downs[0]))
    if ups and ups[0].start() > start:
        raise InvalidInputError(f"{file} has its down marker before its up marker.", "Put the up half first.")
    if not _is_plain(layout):
        return Half(text[:start]) if ups else None, down
    # A file that psql could run whole has the checksum of the whole.
    return Half(text[:start] if has_statements(down.text) else text), down


def above_plain_marker(text: str) -> str:
    """Without the comments of a down half that has no statements."""
    found = [find(layout.markers.down, text) for layout in LAYOUTS if layout.markers and _is_plain(layout)]
    return text[: min((each.start() for each in found if each), default=None)].strip()


def has_statements(text: str) -> bool:
    if not find(r"^[ \t]*(?!--)\S", text):
        return False
    try:
        return any(isinstance(piece, Statement) for piece in split("", text))
    except InvalidInputError:
        return True


def skipped_statements(file: str, text: str) -> InvalidInputError | None:
    for layout in LAYOUTS:
        ups = _markers(layout, text)[0] if layout.markers and layout.markers.skips_what_is_above else []
        ups = ups or (find_all(layout.delimiter, text) if find(layout.header, text) else [])
        if ups and has_statements(text[: ups[0].start()]):
            return InvalidInputError(
                f"{file}:{line_of(ups[0])}: {layout.tool} leaves out the statements above this marker.",
                "Move them below it, or remove them.",
            )
    return None


def refuse_stray_marker(file: str, text: str, layout: Layout) -> None:
    """In an up half. Whatever follows such a line might undo what stands above it."""
    if comment := find(_DOWN, text) and _stray_marker(split(file, text)):
        tool = next((name for sign, name in _TOOLS.items() if find(sign, comment.text)), None)
        raise InvalidInputError(
            f"{file}:{comment.line}: `{' '.join(comment.text.split())[:80]}` looks like the start of a down half"
            f"{f', as {tool} marks it' if tool else ''}. What follows would run as part of `up`.",
            f"If it is one, {_how_to_part(layout)}. If it is only a comment, reword it.",
        )


def _how_to_part(layout: Layout) -> str:
    """In the folder's own way: another tool's markers would change its layout."""
    if layout.markers:
        lines = (f"`{line}`" for line in layout.markers.blank.splitlines() if line)
        return f"mark the halves with {' and '.join(lines)}"
    if Role.DOWN in layout.names:
        return f"move what follows into its down file, named like {layout.down_file}"
    return "move what follows out of the folder"


def _stray_marker(pieces: list[Statement | Comment]) -> Comment | None:
    statements = [n for n, piece in enumerate(pieces) if isinstance(piece, Statement)]
    comments = [
        (n, Comment(piece.line, re.sub(_ONLY_PROSE, "", piece.text, flags=re.IGNORECASE)))
        for n, piece in enumerate(pieces)
        if isinstance(piece, Comment)
    ]
    said = {_words(comment.text) for _, comment in comments}
    last_up = max((n for n, comment in comments if _marks(_UP, comment.text)), default=-1)
    for n, comment in comments:
        words = _words(comment.text)
        if not statements or n > statements[-1] or not re.search(rf"\b({_DOWN})\b", words):
            continue
        # Inside a statement it splits nothing. If a semicolon is lacking above it, the server refuses the whole.
        if comment.line > pieces[statements[bisect(statements, n)]].line:
            continue
        if n < statements[0] and last_up < statements[0]:
            # A heading often says how to roll the file back by hand.
            is_marker = words in ("down", "down migration")
        else:
            has_twin = re.sub(rf"\b({_DOWN})\b", "up", words) in said
            leads = re.match(rf"(\w+ ){{0,3}}({_DOWN})\b", words) and ";" not in comment.text
            marks = _marks(_DOWN, comment.text) or bool(find(_HEADING, comment.text))
            is_marker = has_twin or (marks and not _introduces_a_comment(comment, pieces[n + 1]))
            is_marker = is_marker or bool((marks or leads) and _drops_what_was_made(pieces, n))
        if is_marker:
            return comment
    return None


def _introduces_a_comment(comment: Comment, following: Statement | Comment) -> bool:
    """As `-- To revert, run:` does, with the SQL for that commented out below it."""
    is_sql = isinstance(following, Comment) and find(r"\A--\s*(drop|alter|delete|update) .*;", following.text)
    return bool(is_sql) and comment.text.rstrip().endswith(":") and "down" not in _words(comment.text)


def _drops_what_was_made(pieces: list[Statement | Comment], at: int) -> bool:
    above, below = (
        [" ".join(each.words[:200]) for each in part if isinstance(each, Statement)]
        for part in (pieces[:at], pieces[at:])
    )
    made = {found[1] for sql in above for found in find_all(rf"\b(?:create|add)(?: unique)? {_OBJECT}", sql)}
    return any(found[1] in made for sql in below for found in find_all(rf"\bdrop {_OBJECT}", sql))


def _is_plain(layout: Layout) -> bool:
    return bool(layout.markers and layout.markers.plain_comments)


def _markers(layout: Layout, text: str) -> tuple[list[re.Match[str]], list[re.Match[str]]]:
    if not layout.markers:
        return [], []
    ups, downs = find_all(layout.markers.up, text), find_all(layout.markers.down, text)
    if layout.markers.plain_comments:
        downs = [each for each in downs if _is_outside_quotes(each)] if ups or not layout.markers.up else []
        ups = [each for each in ups if downs and _is_outside_quotes(each)]
    elif not any(map(_is_outside_quotes, ups + downs)):
        return [], []  # The file only quotes a migration. In one of its own, the tool goes by lines alone.
    return ups, downs


def _is_outside_quotes(found: re.Match[str]) -> bool:
    try:
        split("", found.string[: found.start()])
    except InvalidInputError as error:
        return "unterminated" not in error.message
    return True


def _words(comment: str) -> str:
    return " ".join(re.findall("[a-z]+", _lower(comment)))


def _lower(comment: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", comment[:300]).lower()


def _marks(direction: str, comment: str) -> bool:
    """Whether the comment says the direction and little else, apart from a remark after a colon, dash or bracket."""
    if ";" in comment and ("\n" in comment or not _words(comment).startswith("down")):
        return False  # It holds SQL that is commented out.
    text = _lower(comment)
    for said in (text, re.sub(r"(?s)\(.*|(?<=\w)(:|\s+[-\u2013\u2014]+)\s.*", "", text)):
        # A tool's name comes with a sign, as in `+tool down` and `tool: down`.
        words = _words(re.sub(rf"[+@!](?!{direction})\w+|\b(?!{direction})\w+: *(?={direction})", " ", said))
        if re.fullmatch(rf"(({_PADDING}) )*({direction})( ({_PADDING}|{direction}))*", words):
            return True
    # Not a sentence that starts with the word, as in `Down payments are in cents`.
    starts = re.match(rf"(?={direction})(down|up migration)\b", _words(text))
    return bool(starts) and not re.match(rf"\W*[Dd]own[ -](?!({_PADDING})\b)[a-z]", comment)
