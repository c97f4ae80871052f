"""Python's own traceback, with the frames' text remembered. In an outage, thousands of jobs fail on the same line."""

from traceback import StackSummary, TracebackException, format_tb
from types import TracebackType

_MOST_REMEMBERED = 500
_remembered: dict[tuple[object, ...], list[str]] = {}


def format_traceback(error: BaseException) -> str:
    whole = TracebackException.from_exception(error, limit=0, compact=True)
    parts: list[tuple[TracebackException | None, BaseException | None]] = [(whole, error)]
    for described, raised in parts:
        if described is not None and raised is not None:
            described.stack = _Frames(raised.__traceback__)
            parts += (described.__cause__, raised.__cause__), (described.__context__, raised.__context__)
            if isinstance(raised, BaseExceptionGroup):
                parts += zip(described.exceptions or (), raised.exceptions, strict=False)
    return "".join(whole.format())


class _Frames(StackSummary):
    def __init__(self, first: TracebackType | None) -> None:
        self._first = first

    def __bool__(self) -> bool:
        return self._first is not None

    def format(self, **_: object) -> list[str]:
        places, each = [], self._first
        while each:
            code = each.tb_frame.f_code
            places.append((code.co_filename, code.co_qualname, each.tb_lineno, each.tb_lasti))
            each = each.tb_next
        if (lines := _remembered.get(key := tuple(places))) is None:
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            lines = _remembered[key] = format_tb(self._first)
        return lines
