from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from drydock.queue.cron import Cron

NEW_YORK, LORD_HOWE = "America/New_York", "Australia/Lord_Howe"


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def fired(cron, start, hours):
    """As a scheduler sees it that looks every five minutes, and asks afresh each time."""
    looks = [utc(start) + timedelta(minutes=5 * step) for step in range(hours * 12 + 1)]
    return [instant for cursor, now in pairwise(looks) for instant in cron.due(cursor, now, 100).instants]


@pytest.mark.parametrize(
    ("expression", "zone", "start", "expected"),
    [
        ("30 2 * * *", NEW_YORK, "2027-03-14 04:00", "2027-03-14 07:00"),
        ("30 1 * * *", NEW_YORK, "2027-11-07 03:00", "2027-11-07 05:30"),
        ("15 2 * * *", LORD_HOWE, "2027-10-02 13:00", "2027-10-02 15:30"),
        ("45 1 * * *", LORD_HOWE, "2027-04-03 12:00", "2027-04-03 14:45"),
    ],
)
def test_a_fixed_time_fires_once_when_the_clocks_change(expression, zone, start, expected):
    assert fired(Cron(expression, zone), start, hours=8) == [utc(expected)]


@pytest.mark.parametrize(
    ("zone", "start"),
    [
        (NEW_YORK, "2027-03-14 04:00"),
        (NEW_YORK, "2027-11-07 03:00"),
        (LORD_HOWE, "2027-10-02 13:00"),
        (LORD_HOWE, "2027-04-03 12:00"),
    ],
)
def test_a_wildcard_schedule_has_no_gap_when_the_clocks_change(zone, start):
    expected = [utc(start) + timedelta(minutes=15 * step) for step in range(1, 25)]
    assert fired(Cron("*/15 * * * *", zone), start, hours=6) == expected


def test_a_long_absence_gives_the_last_instants_and_counts_the_rest():
    now = utc("2027-01-01 00:00")
    due = Cron("@hourly", "UTC").due(now - timedelta(days=1), now, 2)
    assert due == ([now - timedelta(hours=1), now], 22, now + timedelta(hours=1))
    years = Cron("* * * * * *", "UTC").due(now - timedelta(days=1000), now, 2)
    assert years.instants == [now - timedelta(seconds=1), now]
