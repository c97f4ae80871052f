"""The faults that strike the fleet and the database. None is counted unless it had a victim."""

import contextlib
import random
import shutil
import subprocess

import psutil
import psycopg

from tests.faults.environment import LEASE, ROLE, status_of

_TERMINATE = """
    select count(*) filter (where pg_terminate_backend(pid)) from (
        select pid from pg_stat_activity
        where datname = current_database() and backend_type = 'client backend' and pid <> pg_backend_pid()
        order by state = 'idle', hashint4(pid + %s) limit %s
    ) as victims
"""
_TERMINATE_FLEET = "select count(pg_terminate_backend(pid)) from pg_stat_activity where usename = %s"


class Chaos:
    def __init__(self, environment, seed):
        self._environment, self._seed = environment, seed
        self._weighted = {
            "SIGKILL of a worker": (10, lambda dice: self._kill(self._worker(dice))),
            "SIGSTOP of a worker": (12, lambda dice: self._freeze(self._worker(dice), dice)),
            "SIGKILL of the supervisor": (1, lambda _: self._kill(self._supervisor())),
            "SIGSTOP of the supervisor": (2, lambda dice: self._freeze(self._supervisor(), dice)),
            "immediate restart of PostgreSQL": (1, self._restart),
            "failover that loses commits": (1, self._fail_over),
            "shortage of connections": (1, self._starve),
            "terminated backends": (12, self._terminate),
            "stalled proxy": (3, self._stall),
        }
        self.kinds = list(self._weighted)

    def strikes(self):
        """Deals one fault at each step, for ever. One that finds no victim is owed, and comes first when it can."""
        cards, owed = self._cards(), {}
        while True:
            owed.setdefault(*next(cards))
            struck = next((kind for kind, dice in owed.items() if self._try(kind, dice)), None)
            if struck:
                del owed[struck]
                self._environment.count_fault(struck)
            yield

    def _cards(self):
        """Every kind once, and then by weight. Each has dice of its own, so a second try changes no later fault."""
        dice, deck = random.Random(f"{self._seed} chaos"), self.kinds
        while True:
            for kind in dice.sample(deck, len(deck)):
                yield kind, random.Random(dice.random())
            deck = [kind for kind, (weight, _) in self._weighted.items() for _ in range(weight)]

    def _try(self, kind, dice):
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._weighted[kind][1](dice)

    def _worker(self, dice):
        """One that has registered, and by preference one that holds jobs."""
        running = dict(self._environment.ask("select pid, running from drydock.workers where stopped_at is null"))
        awake = [each for each in self._environment.workers() if each.pid in running and _is_awake(each)]
        return dice.choice([each for each in awake if running[each.pid]] or awake or [None])

    def _supervisor(self):
        process = self._environment.supervisor
        is_up = process and process.poll() is None and "Keeping" in process.output
        return victim if is_up and _is_awake(victim := psutil.Process(process.pid)) else None

    def _kill(self, victim):
        if victim:
            victim.kill()
        return victim

    def _freeze(self, victim, dice):
        if victim:
            victim.suspend()
            # Around the lease, so that a worker often wakes while another is running its jobs.
            self._environment.after(dice.uniform(0.5, 1.6) * LEASE, victim.resume)
        return victim

    def _restart(self, dice):
        self._environment.server.stop("immediate")
        self._environment.pause(dice.choice((0, 0, 1.25 * LEASE)))
        self._environment.server.start()
        return True

    def _fail_over(self, dice):
        """The replica stops receiving once it is copied, so whatever is committed after that is lost."""
        environment, server = self._environment, self._environment.server
        data, replica = server.folder / "data", server.folder / "replica"
        with environment.one_history:
            environment.mark("replica fell behind")
            self._run("pg_basebackup", "-d", environment.dsn, "-D", replica, "-c", "fast", "--no-sync", "--no-manifest")
            environment.pause(dice.uniform(0.2, 1) * LEASE)
            server.stop("immediate")
            shutil.rmtree(data)
            replica.rename(data)
            (data / "standby.signal").touch()
            # For a moment it answers as a standby, as a real one does.
            server.start()
            environment.mark("replica promoted")
            self._run("pg_ctl", "promote", "--wait", "-D", data)
        return True

    def _run(self, program, *arguments):
        server = self._environment.server
        subprocess.run(
            [server.bindir / program, *arguments], check=True, capture_output=True, **server.process_options()
        )

    def _starve(self, dice):
        """Everyone has to connect again, and only a few can."""
        with psycopg.connect(self._environment.dsn, autocommit=True) as conn:
            conn.execute(f"alter role {ROLE} connection limit {dice.choice((1, 2, 3, 5, 8))}")
            [(victims,)] = conn.execute(_TERMINATE_FLEET, [ROLE])
            self._environment.pause(dice.uniform(0.5, 2) * LEASE)
            conn.execute(f"alter role {ROLE} connection limit -1")
        return victims

    def _terminate(self, dice):
        """Those in the middle of a call or transaction go first."""
        return self._environment.ask(_TERMINATE, dice.randrange(10**6), dice.choice((1, 2, 4, 8, 100)))[0][0]

    def _stall(self, dice):
        proxy = self._environment.proxy
        if stalled := proxy.connections():
            proxy.stall()
            self._environment.after(dice.uniform(0.1, 1.5) * LEASE, proxy.heal)
            # Only once every deadline of a worker's has passed. A handler's own query has none.
            self._environment.after(3 * LEASE, lambda: proxy.cut(only_stalled=True))
        return stalled


def _is_awake(process):
    return status_of(process) not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
