"""Reads the journal."""

import heapq
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar

import msgspec
from psycopg.rows import class_row, dict_row

from drydock.db.connect import Connection
from drydock.db.errors import InvalidInputError
from drydock.targets.model import Field, Setting, Value
from drydock.wording import listing

_NOTES_SHOWN = 5

T = TypeVar("T")
StepStatus = Literal["pending", "started", "failed", "done", "skipped", "undone", "not undone"]


@dataclass(frozen=True)
class Waiting:
    """A question that can be answered now, from any machine."""

    id: int
    run_id: int
    step_id: str
    question: str
    asked_at: datetime
    waits_for: str
    """Who may answer, in words."""

    def __str__(self) -> str:
        return f"Run {self.run_id} is waiting at step {self.step_id} for {self.waits_for}: {self.question}"

    @property
    def with_next_command(self) -> str:
        return f"{self}\nAnswer with: drydock approve {self.run_id} (to refuse, add --refuse)"


@dataclass(frozen=True)
class Note:
    at: datetime
    actor: str
    message: str

    def __str__(self) -> str:
        return f"Note from {self.actor} at {self.at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC: {self.message}"


@dataclass(frozen=True)
class Progress:
    """What the step that is being executed was last waiting for."""

    step_id: str
    summary: str
    details: list[str]
    at: datetime


@dataclass(frozen=True)
class Run:
    id: int
    runbook: str
    target: str
    params: dict[str, Any]
    status: Literal["running", "stopped", "abandoned", "aborting", "succeeded", "aborted"]
    """`abandoned` is `running` with an executor that has gone silent."""
    subjects: list[str]
    step: str | None
    """The first step that is not finished, while the run is open."""
    started_by: str
    started_at: datetime
    finished_at: datetime | None
    executor: str | None
    """Who is executing it now, if anyone."""
    waiting: Waiting | None = None
    progress: Progress | None = None
    notes: list[Note] = field(default_factory=list)
    has_begun: bool = True
    """False until its first step starts, as in a later wave."""

    @property
    def is_open(self) -> bool:
        return self.finished_at is None

    @property
    def place(self) -> str:
        """How far an open run is, in words that follow its status."""
        if not self.is_open:
            return ""
        if not self.has_begun:
            return ", no step begun"
        return f" at {self.step}" if self.step else "" if self.status == "aborting" else ", all steps done"

    @property
    def handover(self) -> list[str]:
        """What a person who comes to it should know: its latest notes, and who is to answer what."""
        asked = [self.waiting.with_next_command] if self.waiting else []
        return [*(f"Run {self.id}: {note}" for note in self.notes[-_NOTES_SHOWN:]), *asked]

    @property
    def next_commands(self) -> str:
        """For an open run that nobody is executing."""
        resume = "" if self.status == "aborting" else f"Finish it with: drydock resume {self.id}\n"
        return f"{resume}Undo it with: drydock abort {self.id}"


@dataclass(frozen=True)
class Recipe:
    """What it takes to plan a run again."""

    origin: str
    digest: str
    sources: dict[str, str]
    params: dict[str, Any]
    withheld: list[str]
    folder: str


@dataclass(frozen=True)
class StepRecord:
    id: str
    action: str
    description: str
    status: StepStatus
    started_at: datetime | None
    finished_at: datetime | None
    summary: str
    output: dict[str, Any]
    memo: dict[str, Any]

    @property
    def is_finished(self) -> bool:
        return self.status in ("done", "skipped")

    @property
    def awaits_undo(self) -> bool:
        return self.started_at is not None and self.status not in ("undone", "not undone")


@dataclass(frozen=True)
class Recorded:
    field: Field
    name: str
    version: str
    recorded_by: str
    original: Value
    latest: Value
    """As the run last left it."""
    revision: str
    released: bool

    @property
    def setting(self) -> Setting:
        return Setting(self.field, self.name, self.version)

    @property
    def is_changed(self) -> bool:
        """Whether the run has changed it and has yet to put it back."""
        return self.latest != self.original and not self.released


@dataclass(frozen=True)
class JournalEvent:
    at: datetime
    actor: str
    step_id: str | None
    kind: str
    message: str
    data: dict[str, Any]
    """For kind `changed`: field, name, version, before and after."""


@dataclass(frozen=True)
class ChangeByHand:
    at: datetime
    actor: str
    login: str
    change: str
    reason: str

    def __str__(self) -> str:
        return f"{self.change} Reason: {self.reason}" if self.reason else self.change


@dataclass(frozen=True)
class Report:
    run: Run
    steps: list[StepRecord]
    settings: list[Recorded]
    events: list[JournalEvent]


_RUNS = """
    select id, runbook, target, params,
        case when status = 'running' and not executing then 'abandoned' else status end as status,
        array(select subject from drydock_ops.held_subjects where run_id = runs.id order by subject) as subjects,
        (select steps.id from drydock_ops.steps
         where run_id = runs.id and runs.finished_at is null and steps.status in ('pending', 'started', 'failed')
         order by position limit 1) as step,
        exists (select from drydock_ops.steps where run_id = runs.id and steps.status <> 'pending') as has_begun,
        started_by, started_at, finished_at, case when executing then executor end as executor,
        (select to_json(asked) from drydock_ops.waiting_questions as asked where run_id = runs.id limit 1) as waiting,
        (select to_json(progress) from drydock_ops.progress join drydock_ops.steps using (run_id)
         where run_id = runs.id and executing and steps.id = step_id and steps.status = 'started') as progress,
        to_json(array(select to_json(events) from drydock_ops.events
            where run_id = runs.id and kind = 'note' order by id)) as notes
    from drydock_ops.runs, lateral (select coalesce(lease_expires_at > clock_timestamp(), false) as executing) as lease
    where (%(id)s::numeric is null or id = %(id)s) and (not %(only_open)s or finished_at is null)
    order by id desc
    limit %(limit)s
"""


class History:
    def __init__(self, conn: Connection) -> None:
        self._conn = conn

    def runs(self, *, only_open: bool = False, limit: int | None = None) -> list[Run]:
        """Newest first."""
        return self._runs(id=None, only_open=only_open, limit=limit)

    def run(self, run_id: int) -> Run:
        found = self._runs(id=run_id, only_open=False, limit=1)
        if not found:
            raise InvalidInputError(
                f"This database has no run {run_id}.",
                "List them with: drydock runs\nA failover or a restore can lose a run, and its fence with it.",
            )
        return found[0]

    def open_run(self, run_id: int | None) -> Run:
        """That run, or else the only open one."""
        if run_id is not None:
            run = self.run(run_id)
            if not run.is_open:
                raise InvalidInputError(
                    f"Run {run_id} is over ({run.status}), so nothing was changed.", f"See: drydock report {run_id}"
                )
            return run
        runs = self.runs(only_open=True)
        if not runs:
            raise InvalidInputError("No run is open, so nothing was changed.", "See past runs with: drydock runs")
        if len(runs) > 1:
            each = listing(f"{run.id} ({run.runbook}: {listing(run.subjects)})" for run in runs)
            raise InvalidInputError(f"Several runs are open: {each}.", "Give the run's number.")
        return runs[0]

    def recipe(self, run_id: int) -> Recipe:
        return self._stored(Recipe, "runs where id = %s", run_id)[0]

    def steps(self, run_id: int) -> list[StepRecord]:
        return self._stored(StepRecord, "steps where run_id = %s order by position", run_id)

    def settings(self, run_id: int) -> list[Recorded]:
        return self._stored(Recorded, "recorded_settings where run_id = %s order by name, version, field", run_id)

    def events(self, run_id: int) -> list[JournalEvent]:
        return self._stored(JournalEvent, "events where run_id = %s order by id", run_id)

    def starting_facts(self, run_id: int) -> dict[str, Any]:
        return next((event.data for event in self.events(run_id) if event.kind == "started"), {})

    def report(self, run_id: int) -> Report:
        """Its events include what operators changed by hand while the run was open."""
        run = self.run(run_id)
        by_hand = self.manual_changes(since=run.started_at, until=run.finished_at)
        others = (JournalEvent(each.at, each.actor, None, "by hand", f"By hand: {each}", {}) for each in by_hand[::-1])
        events = list(heapq.merge(self.events(run_id), others, key=lambda event: event.at))
        return Report(run, self.steps(run_id), self.settings(run_id), events)

    def manual_changes(
        self, *, since: datetime | None = None, until: datetime | None = None, limit: int | None = None
    ) -> list[ChangeByHand]:
        """Newest first."""
        query = """
            select at, actor, login, change, reason from drydock_ops.manual_changes
            where at between coalesce(%s::timestamptz, '-infinity') and coalesce(%s::timestamptz, 'infinity')
            order by at desc limit %s
        """
        return self._select(ChangeByHand, query, [since, until, limit])

    def _runs(self, **params: object) -> list[Run]:
        with self._conn.cursor(row_factory=dict_row) as cursor:
            return msgspec.convert(cursor.execute(_RUNS, params).fetchall(), list[Run])

    def _stored(self, record: type[T], source: str, run_id: int) -> list[T]:
        """The record's fields are the table's columns."""
        return self._select(record, f"select {', '.join(record.__annotations__)} from drydock_ops.{source}", [run_id])

    def _select(self, record: type[T], query: str, params: Any) -> list[T]:
        with self._conn.cursor(row_factory=class_row(record)) as cursor:
            return cursor.execute(query, params).fetchall()
