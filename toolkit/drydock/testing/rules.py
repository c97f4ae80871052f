"""What both testers do, written once as coroutines. The blocking tester's never have anything to wait for."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack
from uuid import UUID

import msgspec

from drydock.db.drivers.base import Driver
from drydock.db.errors import DrydockError, InvalidInputError
from drydock.queue import codec
from drydock.queue.app import App, Handler
from drydock.queue.client.bulk import LIVE
from drydock.queue.client.call import Statement, invoke, names
from drydock.queue.client.operations.jobs import JobRecord
from drydock.queue.client.operations.specs import NO_PAYLOAD, JobOptions
from drydock.queue.job import ClaimLostError, Extra
from drydock.queue.worker.claim import Batch, Claim
from drydock.queue.worker.recording.outcomes import for_any_driver
from drydock.queue.worker.recording.transactions import JobTransaction
from drydock.queue.worker.running import verdict
from drydock.testing.lending import SharedSession
from drydock.wording import count, suggest

_MOST_RUNS = 1000
_FIRST = -(2**31)
_MOST_SHOWN = 20
_LATER = ("scheduled", "backoff")
_OTHER_CONNECTION = (
    "In a test, this usually means that the handler gave job.transaction() a connection other than the test's, which "
    "cannot see the test's claim. Bind the handler's session to the connection that drydock_connection returns."
)


class Rules:
    def __init__(self, app: App) -> None:
        self._app = app

    async def _ask(self, operation: str, /, *args: Any, **named: Any) -> Any:
        """Call the client's method of that name."""
        raise NotImplementedError

    async def _open(self) -> Driver:
        raise NotImplementedError

    async def _send(self, statement: Statement) -> list[dict[str, Any]]:
        raise NotImplementedError

    async def _call(self, handler: Handler, job: Claim) -> object:
        raise NotImplementedError

    async def run(
        self, kind: str, payload: object = NO_PAYLOAD, *, raising: bool = True, **options: Unpack[JobOptions]
    ) -> JobRecord:
        """Enqueue one job, run it and no other, and give it as it is then stored. `options` are enqueue's."""
        if kind not in self._app.handlers:
            raise InvalidInputError(f"The app has no handler of {kind}.", suggest(kind, self._app.handlers, "kind"))
        added = await self._ask("enqueue", kind, payload, **{**options, "priority": _FIRST})
        worker = await self._register([kind], [options.get("queue") or "default"])
        claim = await self._claim(worker, lambda job_id: job_id == added.id)
        await self._ask("stop_worker", worker)
        if claim:
            return await self._run(claim, raising)
        raise InvalidInputError(
            f"Job {added.id} cannot run now: it is {(await self._ask('get_job', added.id)).status}.",
            "Leave out what holds it back, such as a delay or children, or enqueue it and call run_pending().",
        )

    async def run_pending(
        self, queue: str | Iterable[str] | None = None, *, scheduled: bool = False, raising: bool = True
    ) -> list[JobRecord]:
        """Run jobs in a worker's order until none is due, those that they enqueue included. Gives each after its run.

        With `scheduled`, jobs that wait for their time or for a retry are run too.
        """
        queues, done = names(queue), list[JobRecord]()
        # However long the test takes, a job that has just been put off does not come round again.
        put_off: set[int] = set()
        while True:
            waiting = [job for job in await self._unfinished() if queues is None or job.queue in queues]
            for job in waiting:
                if job.status == "ready" and job.kind not in self._app.handlers:
                    raise AssertionError(
                        f"Job {job.id} is of the kind {job.kind}, which has no handler. "
                        + suggest(job.kind, self._app.handlers, "kind")
                    )
            if waiting and await self._drain({job.queue for job in waiting}, done, put_off, raising):
                continue
            later = [job for job in waiting if job.status in _LATER or (job.status == "ready" and job.id in put_off)]
            if not (scheduled and later):
                return done
            first = min(later, key=lambda job: (job.run_at, job.id))
            put_off.discard(first.id)
            await self._ask("retry", first.id, subtree=False)

    async def enqueued(self, /, kind: str | None = None, payload: object = ..., **fields: object) -> list[JobRecord]:
        """The unfinished jobs that match, oldest first. A dict matches a payload that has those keys, among others."""
        for name in fields.keys() - set(JobRecord.__struct_fields__):
            raise InvalidInputError(f"A job has no field {name}.", suggest(name, JobRecord.__struct_fields__, "field"))
        wanted = payload if payload is ... else msgspec.json.decode(codec.encode(payload))
        return [
            job
            for job in await self._unfinished()
            if kind in (None, job.kind)
            and (payload is ... or _contains(job.payload, wanted))
            and all(getattr(job, name) == given for name, given in fields.items())
        ]

    async def assert_enqueued(
        self, /, kind: str, payload: object = ..., *, times: int = 1, **fields: object
    ) -> list[JobRecord]:
        """Fail unless exactly `times` jobs match, as for `enqueued`. Gives them."""
        __tracebackhide__ = True
        if len(found := await Rules.enqueued(self, kind, payload, **fields)) != times:
            waiting = await self._unfinished()
            asked = _described(kind, "" if payload is ... else codec.encode(payload).decode(), fields)
            lines = [
                _described(job.kind, job.payload_json[:300], {name: getattr(job, name) for name in fields})
                for job in sorted(waiting, key=lambda job: job.kind != kind)[:_MOST_SHOWN]
            ]
            heading = f"Expected {count(times, 'job')} like {asked}, but found {len(found)}. Unfinished: {len(waiting)}"
            raise AssertionError("\n  ".join([heading, *lines]))
        return found

    async def clear(self) -> None:
        """Cancel every unfinished job."""
        for job in await self._unfinished():
            await self._ask("cancel", job.id)

    async def _unfinished(self) -> list[JobRecord]:
        jobs, after = list[JobRecord](), 0
        while after is not None:
            page = await self._ask("list_jobs", status=LIVE, after=after)
            jobs, after = [*jobs, *page.jobs], page.cursor
        return jobs

    async def _register(self, kinds: Iterable[str], queues: Iterable[str]) -> UUID:
        made = await self._ask(
            "register_worker", "tests", "tests", kinds=kinds, queues=queues, name="tests", lease="1d"
        )
        worker: UUID = made.id
        return worker

    async def _drain(self, queues: set[str], done: list[JobRecord], put_off: set[int], raising: bool) -> bool:
        """Whether any job ran."""
        worker, before = await self._register(list(self._app.handlers), queues), len(done)
        while claim := await self._claim(worker, lambda job_id: job_id not in put_off):
            done.append(await self._run(claim, raising))
            if done[-1].status in _LATER:
                put_off.add(claim.id)
            if len(done) > _MOST_RUNS:
                raise AssertionError(f"{_MOST_RUNS:,} jobs have run and there is no end. The last was of {claim.kind}.")
        await self._ask("stop_worker", worker)
        return len(done) > before

    async def _claim(self, worker: UUID, is_wanted: Callable[[int], bool]) -> Claim | None:
        passed_over = []
        while True:
            [row] = await self._send(invoke("claim", worker=worker, max_jobs=1))
            if row["jobs"] and not is_wanted(row["jobs"][0]["id"]):
                passed_over.append((row["jobs"][0]["id"], row["token"]))
            # No wait means that it has set jobs aside, and that there may be others behind them.
            elif row["jobs"] or row["wait"] != 0:
                break
        if passed_over:
            await self._ask("release", passed_over)
        if not row["jobs"]:
            return None
        opener = functools.partial(JobTransaction, SharedSession(await self._open()))
        [fields], batch = row["jobs"], Batch(row["token"], time.monotonic(), 0, lambda: None, opener)
        job = Claim(**fields | {"extra": msgspec.convert(fields["extra"], Extra | None)}, batch=batch)
        if job.extra and job.extra.children:
            job.children = await self._ask("child_results", job.id)
        return job

    async def _run(self, job: Claim, raising: bool) -> JobRecord:
        __tracebackhide__ = True
        handler, result, error = self._app.handlers[job.kind], None, None
        try:
            job.payload = handler.decode(job.payload)
        except Exception as refusal:
            job.outcome = verdict.refuse_payload(job, refusal)
        else:
            try:
                result = await self._call(handler, job)
            except Exception as raised:
                error = raised
                if isinstance(error, ClaimLostError):
                    error.add_note(_OTHER_CONNECTION)
            job.outcome = verdict.decide(job, handler, result, error)
        try:
            if not job.recorded_status:
                await self._send(for_any_driver(job))
            record: JobRecord = await self._ask("get_job", job.id)
        except DrydockError:
            # The handler's error has most likely broken the test's transaction, and says more than this one.
            if error is None:
                raise
            raise error from error.__cause__
        if raising and (error or (job.outcome and job.outcome.action == "fail" and record.status != "completed")):
            raise error or job.error or AssertionError(f"Job {job.id} of {job.kind} failed: {record.last_error}")
        return record


def _contains(found: object, wanted: object) -> bool:
    if isinstance(wanted, Mapping) and isinstance(found, Mapping):
        return all(key in found and _contains(found[key], part) for key, part in wanted.items())
    return found == wanted and isinstance(found, bool) == isinstance(wanted, bool)


def _described(kind: str, payload: str, fields: Mapping[str, object]) -> str:
    return " ".join(filter(None, [kind, payload, *(f"{name}={given!r}" for name, given in fields.items())]))
