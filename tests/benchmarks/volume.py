"""Large tables: a backlog, an old snapshot, and the commands that read everything."""

import time

import psutil

from drydock.db.connect import connect
from tests.benchmarks import features
from tests.benchmarks.report import Table, rate
from tests.benchmarks.rig import poll
from tests.support.processes import DRYDOCK

_MILLION = 1_000_000
_RATE_SINCE = """
    select count(*) / date_part('epoch', %(end)s - %(start)s) from drydock.attempts
    where outcome = 'completed' and ended_at between %(start)s and %(end)s"""


def _add_finished(database, jobs):
    worker = database.value("select gen_random_uuid()")
    database.value("select drydock.register_worker(%s, 'bench', 'bench', 'v1', '{default}', '{job}', '1 hour')", worker)
    for start in range(0, jobs, 2000):
        database.fill(min(2000, jobs - start))
        database.value(
            "select count(drydock.complete_many(array(select id from drydock.live_job where state = 'running'"
            " and worker_id = %s), array_fill(%s::bigint, array[%s::int])))",
            worker, database.value("select token from drydock.claim(%s, 2000)", worker), min(2000, jobs - start),
        )  # fmt: skip
    database.value("select drydock.stop_worker(%s)", worker)


def _rate_over(database, jobs):
    """Like a drain, but the queue does not run dry: it ends when that many acknowledgements are in."""
    since = database.value("select clock_timestamp()")
    worker = database.start_worker(jobs=jobs)
    began = worker.reported("first_call")
    worker.reported("last_call")
    worker.terminate()
    worker.finish()
    ended = database.value(
        "select ended_at from drydock.attempts where outcome = 'completed' and ended_at > %s"
        " order by ended_at offset %s limit 1", since, jobs - 1,
    )  # fmt: skip
    return jobs / (ended.timestamp() - began)


def _memory_over(database, jobs):
    """The worker's megabytes a fifth of the way through, and at their highest."""
    worker = database.start_worker(jobs=jobs)
    worker.reported("first_call")
    process, sizes = psutil.Process(worker.pid), []
    worker.reported("last_call", watch=lambda: sizes.append(process.memory_info().rss / 1e6))
    return max(sizes[: len(sizes) // 5 + 1]), max(sizes)


def backlog(rig):
    jobs, million = rig.sized(50_000), rig.sized(_MILLION)
    with rig.database() as database:
        _add_finished(database, million)
        database.fill(million, run_at="2999-01-01")
        database.fill(million)

        def measure(case):
            if case == "small":
                return features.measure(rig, features.PLAIN)
            database.fill(jobs)
            database.settle()
            return {"rate": _rate_over(database, jobs)}

        results = rig.interleave(["small", "large"], measure)
        early, peak = _memory_over(database, million // 2)
    share = results["large"]["rate"] / results["small"]["rate"]
    return Table(
        ("With 1M jobs ready, 1M scheduled and 1M finished", "Result"),
        [
            ("Rate, against a queue of 50,000", f"{rate(results['large']['rate'])} jobs/s, {share:.0%}"),
            ("Worker's peak memory over 100,000 jobs, and over 500,000", f"{early:.0f} MB, {peak:.0f} MB"),
        ],
        {"80% of the rate": share >= 0.8, "Flat memory, under 150 MB": peak < min(150, early * 1.1)},
    )


def _behind_a_snapshot(rig):
    held, window = 60 * rig.scale, 10 * rig.scale
    plain_rate = features.measure(rig, features.PLAIN)["rate"]
    with rig.database() as database, connect(database.dsn) as reader:
        database.fill(int(max(plain_rate, 20_000) * (held + window) * 1.6) + 20_000)
        database.settle()
        database.start_worker().reported("first_call")
        time.sleep(window / 10)
        before = _window(database, window)
        with reader.transaction():
            reader.execute("set transaction isolation level repeatable read; select from drydock.settings")
            time.sleep(held - window)
            after = _window(database, window)
        database.programs[-1].end()
        if not database.value("select exists (select from drydock.jobs where status = 'ready')"):
            raise RuntimeError("The queue ran dry before the snapshot was closed.")
        first, last = (database.conn.execute(_RATE_SINCE, span).fetchone()[0] for span in (before, after))
    return {"rate": last, "share": last / first}


def snapshot(rig):
    [kept] = rig.interleave(["snapshot"], lambda _: _behind_a_snapshot(rig)).values()
    return Table(
        ("With a snapshot held open for 60 s", "Result"),
        [("Rate in the last 10 s, against the 10 s before it opened",
          f"{rate(kept['rate'])} jobs/s, {kept['share']:.0%}")],
        {"70% of the rate": kept["share"] >= 0.7},
    )  # fmt: skip


def _window(database, seconds):
    start = database.value("select clock_timestamp()")
    time.sleep(seconds)
    return {"start": start, "end": database.value("select clock_timestamp()")}


def commands(rig):
    limits = {"status": 1, "verify": 5, "--help": 0.3}
    with rig.database() as database:
        database.fill(rig.sized(_MILLION))
        database.start_worker(do="stay busy", seconds=600)
        poll(lambda: database.value("select sum(running) from drydock.workers"), every=0.05)
        database.settle()

        def measure(command):
            began = time.perf_counter()
            program = database.start([*DRYDOCK, command])
            program.wait()
            program.finish()
            return {"seconds": time.perf_counter() - began}

        results = rig.interleave(limits, measure)
    return Table(
        ("With 1M jobs, nearly all ready", "From start to exit"),
        [(f"`drydock {command}`", f"{figures['seconds']:.2f} s") for command, figures in results.items()],
        {f"{command} in {most} s": results[command]["seconds"] <= most for command, most in limits.items()},
    )
