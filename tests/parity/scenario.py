"""What a scenario is, and the moves that it makes. A move is SQL text, or a function of the `Play`."""

from dataclasses import dataclass

REFUSED, SUCCEEDED = "refused", "succeeded"


def stopped(step):
    return f"stopped at {step}"


def undone(step):
    """The engine undoes the run. The script stops, and the statements that it printed are run."""
    return f"undone from {step}"


@dataclass(frozen=True)
class Scenario:
    runbook: str
    target: str
    schema: str | None
    name: str
    verdict: str
    changes: dict
    """How the end state differs from the one that `given` left. `play.state_of` has the keys."""
    params: dict
    has_own_params: bool
    given: tuple
    at: dict
    """Moves by step id. The run waits for them, just before that step."""


def scenarios_of(runbook, *, given=(), at=None, target="native", schema=None, **usual):
    """Makes one runbook's scenarios. Each one's `given` follows these moves, and its `at` and parameters override."""
    first, usual_at = given, at or {}

    def scenario(name, verdict, changes=None, *, given=(), at=None, schema=schema, **params):
        texts = {key: str(value) for key, value in (usual | params).items() if value is not None}
        moves = usual_at | (at or {})
        return Scenario(
            runbook, target, schema, name, verdict, changes or {}, texts, bool(params), (*first, *given), moves
        )

    return scenario


def command(name, code=0):
    return f"echo {name} >> ran; exit {code}"


def repeatedly(query):
    """From now until the run has ended."""
    return lambda play: play.repeat(query)


def worker(version="v1", function="emails", queue="default", kinds="send"):
    """Its heartbeat is ahead of the clock, so one look finds it and no scenario depends on a timeout."""
    return f"""
        select drydock.register_worker(
            gen_random_uuid(), 'new', '{function}', '{version}', '{{{queue}}}', '{{{kinds}}}', '1h');
        update drydock.worker set name = id, heartbeat_at = now() + interval '30 minutes' where name = 'new'
    """


def stop(version):
    return f"select drydock.stop_worker(id) from drydock.workers where version = '{version}'"


def jobs(number=1, kind="send", queue="default", delay="0s"):
    spec = f"""{{"kind": "{kind}", "queue": "{queue}", "payload": {{}}, "delay": "{delay}"}}"""
    return f"select drydock.enqueue_many('[{','.join([spec] * number)}]')"


def claim(version="v1"):
    return f"select drydock.claim(id, 100) from drydock.workers where version = '{version}' and alive"


def work(version="v1", error=None, retry=True):
    """Claims the ready jobs and ends them, in one transaction."""
    end = f"fail(job.id, token, '{error}', {retry}, '1h')" if error else "complete(job.id, token)"
    return f"""
        select drydock.{end}
        from (select id from drydock.workers where version = '{version}' and alive offset 0) as worker,
            drydock.claim(worker.id, 100), json_to_recordset(jobs::json) as job (id bigint)
    """


def enable(value, function="emails"):
    return f"select drydock.set_function_enabled('{function}', {value}, 'on-call', 'incident')"


def pause(value, queue="default"):
    return f"select drydock.set_queue_paused('{queue}', {value}, 'on-call', 'incident')"


def retire(version):
    return f"select drydock.set_version_retired('emails', '{version}', true)"


BUSY = [jobs(), claim()]
FINISH = "select drydock.complete(id, token) from drydock.live_job where state = 'running'"
LAPSE = "update drydock.live_job set lease_expires_at = now() where state = 'running'"
# No claim gets past a fence, so a job that is running elsewhere is relabelled.
SLIP_PAST = [
    worker("x1", "elsewhere", "elsewhere"),
    jobs(queue="elsewhere"),
    claim("x1"),
    """update drydock.live_job set queue = 'default', claimed_function = 'emails', claimed_version = 'v1',
        worker_id = (select id from drydock.workers where version = 'v1') where state = 'running'""",
]
