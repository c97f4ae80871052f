import collections
import dataclasses
import datetime
import enum

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError, InvalidLimitError
from drydock.queue import codec
from tests.support.waiting import scalar


@pytest.fixture(scope="module")
def stored(server):
    with connect(server.create_database("codec")) as conn:
        yield lambda encoded: scalar(conn, "select (json_build_array(%s::json) -> 0)::text", encoded.decode())
    server.drop_database("codec")


def types_of(value):
    if isinstance(value, dict):
        return {key: types_of(item) for key, item in value.items()}
    return [types_of(item) for item in value] if isinstance(value, list) else type(value)


texts = st.text(st.characters(exclude_categories=()) | st.sampled_from("\x00\\u0[{\ud800"), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts | st.binary(max_size=2),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(texts | st.integers(), inner),
    max_leaves=6,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(value=values)
def test_a_value_comes_back_exactly_or_is_refused(stored, value):
    try:
        encoded = codec.encode(value)
    except InvalidInputError as refusal:
        assert "payload" in refusal.message
        return
    back = msgspec.json.decode(stored(encoded))
    assert (back, types_of(back)) == (value, types_of(value))


@pytest.mark.parametrize("value", [1e16, -1.5e300, 5e-324, 10**400, "\\u0000", "😀\x7f", [[]] * 500, {"": None}])
def test_awkward_values_come_back(stored, value):
    back = msgspec.json.decode(stored(codec.encode({"value": value})))["value"]
    assert (back, type(back)) == (value, type(value))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": [0, {"b": "x\x00"}]}, "payload.a[1].b has a NUL"),
        ({"a b": "\ud800"}, "payload['a b'] has a lone surrogate"),
        ({"a": {"\x00": 1}}, "A key of payload.a has a NUL"),
        ([float("nan")], "payload[0] is nan"),
        ({"a": {1: 2}}, "payload.a has a key of type int"),
        ({"at": datetime.date(2027, 1, 1)}, "payload.at is of type date"),
        ({"n": 10**5000}, "payload.n is a number of more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_path(value, words):
    with pytest.raises(InvalidInputError) as refusal:
        codec.encode(value)
    assert words in refusal.value.message


def test_size_depth_and_cycles_are_bounded():
    deep, cycle = [], []
    cycle.append(cycle)
    for _ in range(codec.MAX_DEPTH - 1):
        deep = [deep]
    assert codec.encode(deep).count(b"[") == codec.MAX_DEPTH
    for value in ([deep], {"]" * 200: deep}, cycle, "x" * codec.MAX_BYTES):
        with pytest.raises(InvalidLimitError):
            codec.encode(value)


def test_declared_types_and_plain_subclasses_are_accepted():
    @dataclasses.dataclass
    class Visit:
        on: datetime.date
        rooms: tuple[int, int]

    class Name(str):
        pass

    visit = Visit(datetime.date(2027, 1, 1), (1, 2))
    assert msgspec.json.decode(codec.encode(visit), type=Visit) == visit
    colour = enum.StrEnum("Colour", "red").red
    assert codec.encode(collections.OrderedDict(a=Name("x"), b=colour)) == b'{"a":"x","b":"red"}'


def test_any_exception_is_storable():
    class Broken(Exception):
        def __str__(self):
            raise SystemExit

    assert codec.describe_exception(Broken()) == "Broken: (its __str__ failed)"
    with pytest.raises(ValueError) as raised:
        raise ValueError("\x00\ud800 postgresql://app:" + "hunter2@db/x " + "x" * 10_000_000)
    described = codec.describe_exception(raised.value)
    assert described.startswith(r"ValueError: \x00\ud800 postgresql://app:***@db/x")
    assert "Traceback" in described and "hunter2@db/x x" not in described
    assert len(described) <= codec.MAX_ERROR_CHARACTERS
