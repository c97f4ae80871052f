"""HTTP requests. One that changes something is never repeated blindly, just as a command is not."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal

import msgspec

from drydock.db.errors import InvalidInputError
from drydock.db.redaction import redact
from drydock.engine.actions.outside.attempts import (
    NOT_REPEATABLE,
    OutsideAction,
    Retries,
    RetryPause,
    is_said_done,
    keep_trying,
)
from drydock.engine.actions.statements import SendRequest, Statements
from drydock.engine.language.arguments import Range
from drydock.engine.language.document import MAX_DEPTH
from drydock.engine.language.request_text import Headers, Json, Url, mask_in_json, method_of, split_url
from drydock.engine.language.shell_text import Command
from drydock.engine.language.templates import UnavailableError
from drydock.engine.language.values import Names, as_text
from drydock.engine.steps.command_output import KEPT_OUTPUT
from drydock.engine.steps.context import Context, Result, StepContext, StepFailure, Undone
from drydock.engine.steps.web import LONGEST_BODY, RequestError, Response, send

_DOUBT_CHOICES = {"--in-doubt done": "If the request took effect", "--in-doubt retry": "To send it again"}
_FAILURE_CHOICES = {"": "To send the request again", "--in-doubt done": "If you have done it by hand"}
_STATUS = re.compile(r"[1-5](\d\d|xx)")
_SUCCESS = Names(("2xx",))
_GATEWAY_GAVE_UP = (502, 504)
"""The server behind it may have acted all the same."""
_SHOWN_OF_A_BODY = 300


@dataclass(frozen=True, kw_only=True)
class Request:
    url: Annotated[Url, "The URL. An expression in it is percent-encoded, unless the URL starts with it."]
    method: Annotated[
        Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"] | None,
        "By default GET, or POST if the step has `json`.",
    ] = None
    headers: Annotated[Headers | None, "The request's headers."] = None
    json: Annotated[Json | None, "The request's body, as a mapping or a list."] = None
    status: Annotated[Names, "The statuses that pass, such as 200 or 2xx. A redirect is not followed."] = _SUCCESS
    contains: Annotated[str, "Text that the response's body must contain."] = ""
    timeout: Annotated[
        timedelta,
        "The timeout of one request.",
        Range(timedelta(milliseconds=1), timedelta(days=1), "Use one like 30s."),
    ] = timedelta(seconds=30)

    @property
    def verb(self) -> str:
        return method_of(self.method, self.json)

    @property
    def changes(self) -> bool:
        return self.verb not in ("GET", "HEAD")

    @property
    def line(self) -> str:
        return f"{self.verb} {self.url}"

    @property
    def expectation(self) -> str:
        return f"status {' or '.join(self.status)}" + (f", with {self.contains} in the body" if self.contains else "")

    def passes(self, status: int) -> bool:
        return str(status) in self.status or f"{status // 100}xx" in self.status

    def parts(self) -> tuple[str, dict[str, str], Any]:
        """Its URL, headers and body."""
        split_url(url := self.url.text())
        return url, self.headers.texts() if self.headers else {}, self.json and self.json.value()


@dataclass(frozen=True, kw_only=True)
class Http(Request, OutsideAction):
    """Sends an HTTP request and checks the response.

    If the run is interrupted during a request other than GET or HEAD, the request is in doubt, as a `shell` command is.
    It is not sent again unless it is `repeatable` or you say so.

    Results: `status` is the status code, `body` is the start of the body, and `json` is the parsed body.
    """

    wait: Annotated[timedelta, "Repeat the request for this long, until it passes. It must be repeatable."] = timedelta(
        0
    )
    undo_: Annotated[
        Request | None,
        "The request that `abort` sends. It takes `url` to `timeout` above, and can use this step's results.",
    ] = None
    repeatable: Annotated[
        bool, "Whether it is safe to send the request, or its undo, twice. For GET and HEAD it always is."
    ] = False
    retries: Retries = 0
    retry_pause: RetryPause = timedelta(seconds=2)
    each_database: Annotated[bool, "In a run over many databases, send the request once for each database."] = False
    sample: Annotated[Json | None, "The JSON response that a rehearsal uses in place of a real one."] = None
    statements = Statements(language=SendRequest())

    def describe(self) -> str:
        return f"Wait up to {as_text(self.wait)} for: {self.line}" if self.wait else f"Send: {self.line}"

    def describe_check(self) -> str:
        return f"The answer has {self.expectation}."

    def describe_undo(self) -> str:
        if self.undo_:
            return f"Sends: {self.undo_.line}"
        return "It cannot be undone; abort says so." if self.changes else super().describe_undo()

    def is_repeatable(self) -> bool:
        return self._can_repeat(self)

    def mistakes(self) -> Iterator[tuple[str, str]]:
        if (self.retries or self.wait) and not self.is_repeatable():
            yield NOT_REPEATABLE
        for request in filter(None, (self, self.undo_)):
            if any(not _STATUS.fullmatch(each) and "<" not in each for each in request.status):
                yield f"expects the status {as_text(request.status)}.", "Write it like 200, 2xx or [200, 404]."
            if request.json and not request.changes:
                yield f"gives a {request.verb} a body.", "Leave out json, or use another method."

    def preflight(self, ctx: Context) -> list[str]:
        for request in filter(None, (self, self.undo_)):
            try:
                request.parts()
            except UnavailableError:
                continue
            except InvalidInputError as error:
                raise InvalidInputError(f"{request.line} cannot be sent. {error.message}", error.remedy) from None
        return []

    def execute(self, ctx: StepContext) -> None:
        if reason := self._took_effect(ctx, "command", self):
            unknown = {"status": None, "body": "", "json": None}
            ctx.finish(Result(f"The request was not sent again: {reason}. Its answer is unknown.", unknown))
            return

        def finish(answer: Response) -> None:
            ctx.finish(Result(f"The answer was {_status_line(answer)}.", _results(answer)))

        self._carry_out(ctx, "command", self, finish, self.wait.total_seconds())

    def describe_remains(self, ctx: StepContext, code: int | None) -> str:
        how = "was sent" if code == 0 else f"got {code}, perhaps half way" if code else "may have taken effect"
        return f"The request {how}, and cannot be undone: {self.line}"

    def carry_out_undo(self, ctx: StepContext) -> None:
        assert self.undo_
        if not ctx.record.output.get("status") and _lacks_a_value(self.undo_):
            words = f"Its undo needs the answer, which is unknown. If it took effect, undo it by hand: {self.line}"
            ctx.finish_undo(Undone(words, complete=False))
        elif reason := self._took_effect(ctx, "undo", self.undo_):
            ctx.finish_undo(Undone(f"Its undo was not sent again: {reason}."))
        else:
            sent = Undone(f"Sent its undo: {self.undo_.line}")
            self._carry_out(ctx, "undo", self.undo_, lambda _: ctx.finish_undo(sent))

    def _can_repeat(self, request: Request) -> bool:
        return self.repeatable or not request.changes

    def _took_effect(self, ctx: StepContext, purpose: str, request: Request) -> str | None:
        """How it is known that an earlier attempt took effect, or None if the request is to be sent."""
        attempt = ctx.memo.get(purpose)
        is_in_doubt = attempt and attempt["exit"] is None and not self._can_repeat(request)
        if attempt and attempt["exit"] == 0:
            return "it had passed"
        if not is_in_doubt and not (purpose in ctx.memo and ctx.operator.in_doubt):
            return None
        noun = "request" if purpose == "command" else "undo"
        situation = f"The {noun} of step {ctx.step_id} is in doubt: {request.line} may or may not have taken effect."
        if not is_said_done(ctx, situation, _DOUBT_CHOICES):
            return None
        ctx.remember(**{purpose: {"exit": 0}})
        return f"{ctx.journal.actor} says that it took effect"

    def _carry_out(
        self, ctx: StepContext, purpose: str, request: Request, finish: Callable[[Response], None], patience: float = 0
    ) -> None:
        retries, patience = (self.retries, patience) if self._can_repeat(request) else (0, 0)
        answer = keep_trying(ctx, lambda: self._attempt(ctx, purpose, request), retries, self.retry_pause, patience)
        with ctx.transaction():
            if purpose in ctx.memo:
                ctx.remember(**{purpose: {"exit": 0}})
            finish(answer)

    def _attempt(self, ctx: StepContext, purpose: str, request: Request) -> Response:
        """In the memo, `exit` is null while it is in doubt. One that surely did nothing leaves the memo as it was."""
        url, headers, body = request.parts()
        earlier, is_journalled = ctx.memo.get(purpose), request.changes or bool(self.undo_)
        if is_journalled:
            ctx.remember(**{purpose: {"exit": None}})
        if substitute := ctx.options.substitute:
            substitute(ctx.step_id, ctx.action_name, purpose, Command.literal("true"))
            ctx.underway()
            sample = msgspec.json.encode(self.sample.value()).decode() if self.sample else ""
            return Response(int(request.status[0].replace("x", "0")), "from a stand-in", sample)
        ctx.underway()
        try:
            answer = send(request.verb, url, headers=headers, json_body=body, timeout=request.timeout.total_seconds())
        except RequestError as error:
            ctx.session.revive()
            if error.was_sent:
                raise self._failure(request, error.message, (), is_in_doubt=True) from None
            if is_journalled:
                ctx.remember(**{purpose: earlier})
            raise self._failure(request, f"{error.message} Nothing was sent.", (), is_in_doubt=False) from None
        ctx.session.revive()
        if not (flaw := _flaw(request, answer)):
            return answer
        is_refused = answer.status >= 400 and answer.status not in _GATEWAY_GAVE_UP
        if is_journalled and is_refused:
            ctx.remember(**{purpose: earlier if answer.status < 500 else {"exit": answer.status}})
        shown = " ".join(_results(answer)["body"].split())[:_SHOWN_OF_A_BODY]
        raise self._failure(request, flaw, (shown,) if shown else (), is_in_doubt=not is_refused)

    def _failure(self, request: Request, message: str, details: tuple[str, ...], *, is_in_doubt: bool) -> StepFailure:
        if is_in_doubt and not self._can_repeat(request):
            return StepFailure(f"{message} The request is in doubt.", details, choices=_DOUBT_CHOICES)
        return StepFailure(message, details, choices=_FAILURE_CHOICES if request.changes else None)


def _lacks_a_value(request: Request) -> bool:
    try:
        request.parts()
    except UnavailableError:
        raise  # A secret, which the operator can supply.
    except InvalidInputError:
        return True
    return False


def _status_line(answer: Response) -> str:
    return f"{answer.status} {answer.reason[:60]}".strip()


def _flaw(request: Request, answer: Response) -> str:
    if not request.passes(answer.status):
        return f"The answer was {_status_line(answer)}, not {' or '.join(request.status)}."
    if request.contains in answer.text:
        return ""
    why = f"is longer than {LONGEST_BODY // 1024} KiB" if answer.is_too_long else f"lacks {request.contains}"
    return f"The answer was {_status_line(answer)}, but its body {why}."


def _results(answer: Response) -> dict[str, Any]:
    parsed = None
    with suppress(msgspec.DecodeError, RecursionError):
        parsed = decoded if _is_shallow(decoded := msgspec.json.decode(answer.text.removeprefix("\ufeff"))) else None
    mask_in_json(parsed)
    # Half a secret could not be masked later, so a body that is cut is masked first.
    body = answer.text if len(answer.text) <= KEPT_OUTPUT else redact(answer.text)[:KEPT_OUTPUT]
    return {"status": answer.status, "body": body, "json": parsed}


def _is_shallow(value: Any, room: int = MAX_DEPTH) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return room > 0 and all(_is_shallow(item, room - 1) for item in items)
