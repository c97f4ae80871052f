import traceback

import pytest

from drydock.queue.tracebacks import format_traceback


def caught(call, *args):
    try:
        call(*args)
    except BaseException as error:
        return error
    raise AssertionError


def on_one_of_two_places(n):
    return {0: 1}[n % 2] / n


def caused(n):
    raise ValueError(n) from caught(on_one_of_two_places, n)


def while_handling(n):
    try:
        caused(n)
    finally:
        on_one_of_two_places(n)


def grouped(n):
    group = ExceptionGroup("several", [caught(caused, n), OSError("never raised"), caught(while_handling, n + 1)])
    group.add_note(f"note {n}")
    raise ExceptionGroup("outer", [group])


def in_a_circle(n):
    first, second = caught(caused, n), caught(caused, n + 1)
    first.__cause__, second.__cause__ = second, first
    raise first


def deep(n):
    deep(n)


@pytest.mark.parametrize("call", [on_one_of_two_places, caused, while_handling, grouped, in_a_circle, deep])
def test_it_is_what_python_prints_also_when_remembered(call):
    for n in (0, 1, 3, 0):
        error = caught(call, n)
        assert format_traceback(error) == "".join(traceback.format_exception(error))
