import os
import time

import pytest


def wait_until(condition, timeout=60):
    """Poll until `condition()` is truthy and return it. The timeout only bounds a failure; it orders nothing."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout}s"
        time.sleep(0.02)
    return result


def scalar(conn, query, *params):
    row = conn.execute(query, params or None).fetchone()
    return row[0] if row else None


def wait_until_blocked_by(observer, holder):
    """Wait until some session queues behind a lock of `holder`'s."""
    blocked = "select count(*) from pg_locks where not granted and %s = any(pg_blocking_pids(pid))"
    wait_until(lambda: scalar(observer, blocked, holder.info.backend_pid))


def unavailable(reason):
    """Skip for want of an outside program or package, except where everything is required to run."""
    if os.environ.get("DRYDOCK_TEST_REQUIRE_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)
