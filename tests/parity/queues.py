"""The runbooks that work on queues, jobs and shards, on the native queue."""

from tests.parity.scenario import (
    BUSY,
    LAPSE,
    REFUSED,
    SLIP_PAST,
    SUCCEEDED,
    claim,
    command,
    enable,
    jobs,
    pause,
    repeatedly,
    scenarios_of,
    stop,
    stopped,
    work,
    worker,
)

PAUSED = {"paused": "default"}
RUNNING = {"jobs": "1 running in default"}

window = scenarios_of("maintenance-window", given=[worker()], queue="default", command=command("work"), drain_timeout=0)
WINDOW = [
    window(
        "one queue was paused", SUCCEEDED, {"ran": "work"}, given=[jobs(), pause(True, "other")], queue="default,other"
    ),
    window("another queue is busy", SUCCEEDED, {"ran": "work"}, given=[*BUSY, jobs(queue="other")], queue="other"),
    window("unknown queue", REFUSED, queue="defualt"),
    window("a job hangs", stopped("drain"), PAUSED, given=BUSY),
    window("command fails", stopped("maintain"), PAUSED | {"ran": "work"}, command=command("work", 1)),
    window("pause is lifted", stopped("maintain"), at={"maintain": [pause(False)]}),
    window("a job runs after the drain", stopped("maintain"), PAUSED | RUNNING, at={"maintain": SLIP_PAST}),
    window(
        "someone pauses it too",
        stopped("restore"),
        PAUSED | {"ran": "work"},
        at={"restore": [pause(False), pause(True)]},
    ),
]

move = scenarios_of(
    "move-queue", given=[worker(), worker("f1", "fresh", "fresh")], queue="default", to="fresh", drain_timeout=0
)
MOVE = [
    move(
        "in batches",
        SUCCEEDED,
        {"jobs": "2 scheduled in fresh, 5 ready in fresh"},
        given=[jobs(5), jobs(2, delay="1h")],
        batch=2,
    ),
    move(
        "one kind of a paused queue",
        SUCCEEDED,
        {"jobs": "1 ready in default, 2 ready in fresh"},
        given=[jobs(2), jobs(kind="digest"), pause(True)],
        kind="send",
    ),
    move("parked", SUCCEEDED, {"jobs": "1 ready in lot"}, given=[jobs()], to="lot", park="true"),
    move("to a paused queue", SUCCEEDED, {"jobs": "1 ready in fresh"}, given=[jobs(), pause(True, "fresh")]),
    move("unknown queue", REFUSED, queue="defualt"),
    move("empty to a misspelt name", REFUSED, to="frseh"),
    move("to a bad name", REFUSED, given=[jobs()], to="q" * 300, park="true"),
    move("to itself", REFUSED, given=[jobs()], to="default"),
    move("nobody runs the kind there", REFUSED, given=[jobs(kind="digest")]),
    move("the worker there has stopped", REFUSED, given=[jobs(), stop("f1")]),
    *(move(f"batch {size}", REFUSED, given=[jobs()], batch=size) for size in (0, 5001)),
    move("a job hangs", stopped("drain"), PAUSED, given=[*BUSY, jobs()]),
    move("pause is lifted", stopped("move"), given=[jobs()], at={"move": [pause(False)]}),
]

AGE = "update drydock.live_job set claimed_at = now() - interval '2h' where state = 'running'"
# Of three running jobs, the first has lapsed and the second hangs.
STUCK = [worker(), jobs(3), claim(), f"{LAPSE} and id = 1", f"{AGE} and id = 2"]
RESCUED = {"jobs": "1 ready in default, 2 running in default"}
recover = scenarios_of("recover-stuck-jobs", given=STUCK)
RECOVER = [
    recover("lapsed with no worker left", SUCCEEDED, RESCUED, given=[stop("v1")]),
    recover(
        "hung too",
        SUCCEEDED,
        {"jobs": "1 ready in default, 1 running in default, 1 scheduled in default"},
        running_for="1h",
    ),
    recover("hung in another queue", SUCCEEDED, RESCUED, given=[pause(True, "other")], running_for="1h", queue="other"),
    recover("running for 0", REFUSED, running_for=0),
    recover("unknown queue", REFUSED, running_for="1h", queue="defualt"),
]


def dead(number, kind="send", error="boom"):
    return [worker("d1", "doomed", kinds=kind), jobs(number, kind), work("d1", error, retry=False), stop("d1")]


FAILING = {"replay": [repeatedly(work(error="boom"))]}
replay = scenarios_of(
    "replay-dead-jobs", given=[*dead(8), worker()], at={"replay": [repeatedly(work())]}, queue="default", pause=0
)
ALL_BUT_ONE = {"jobs": "1 dead in default, 8 completed in default"}
REPLAY = [
    replay("all", SUCCEEDED, {"jobs": "8 completed in default"}),
    replay("by kind", SUCCEEDED, ALL_BUT_ONE, given=dead(1, "digest"), kind="send"),
    replay(
        "by error beside a kind with no worker", SUCCEEDED, ALL_BUT_ONE, given=dead(1, "digest", "other"), error="boom"
    ),
    replay("an error is plain text", SUCCEEDED, error="b%m"),
    replay("none died so lately", SUCCEEDED, given=[stop("v1")], died_within="1ms"),
    replay("failures are tolerated", SUCCEEDED, {"jobs": "8 backoff in default"}, at=FAILING, tolerance="100%"),
    replay("unknown queue", REFUSED, queue="defualt"),
    replay("a kind has no worker", REFUSED, given=dead(1, "digest"), timeout=0),
    replay("paused", REFUSED, given=[pause(True)], timeout=0),
    replay("disabled", REFUSED, given=[enable(False)], timeout=0),
    *(replay(f"tolerance {value}", REFUSED, tolerance=value) for value in ("10", "-0.1")),
    *(replay(f"batch {size}", REFUSED, batch=size) for size in (0, 5001)),
    replay("they fail again", stopped("replay"), {"jobs": "3 dead in default, 5 backoff in default"}, at=FAILING),
    replay(
        "a batch is not tried",
        stopped("replay"),
        {"jobs": "2 ready in default, 6 dead in default"},
        at={"replay": []},
        batch=2,
        timeout=0,
    ),
]


def in_shard(delay="0s"):
    return f"""select drydock.schedule_in_shard(1, '{{"kind": "send", "payload": {{}}, "delay": "{delay}"}}')"""


SHARD = "select drydock.create_shard('default', now() - interval '1h', now() + interval '1h')"
CLOSED = {"closed": "default"}
shard = scenarios_of("drain-shard", given=[SHARD, worker()], shard=1, timeout="1m")
SHARDS = [
    shard(
        "its job ends",
        SUCCEEDED,
        CLOSED | {"jobs": "1 completed in default"},
        given=[in_shard()],
        at={"drain": [repeatedly(work())]},
    ),
    shard("closed already", SUCCEEDED, given=["select drydock.close_shard(1)", jobs()]),
    shard("unknown shard", REFUSED, shard=2),
    shard("nobody claims", REFUSED, given=[in_shard(), stop("v1")]),
    shard("a job is due too late", REFUSED, given=[in_shard("30m")]),
    shard("a job is left", stopped("drain"), CLOSED, given=[in_shard(), stop("v1")], timeout=0),
    shard(
        "its worker stops meanwhile",
        stopped("drain"),
        CLOSED,
        given=[in_shard()],
        at={"drain": [stop("v1")]},
        timeout="100ms",
    ),
]

SCENARIOS = [*WINDOW, *MOVE, *RECOVER, *REPLAY, *SHARDS]
