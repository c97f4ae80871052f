"""A home-made jobs table behind a gate, whose workers are plain connections."""

from concurrent.futures import ThreadPoolExecutor

import psycopg

from drydock.db.connect import connect
from drydock.gate.target import GatedTarget
from drydock.migrate.install import apply_sql
from drydock.targets.model import Setting

TABLE = """
    create table jobs (id bigint generated always as identity primary key, queue text not null default 'default',
        kind text not null default 'send', state text not null default 'ready', worker text, started_at timestamptz)
"""
FILE = """\
name: shop
table: jobs
claim: old.state = 'ready' and new.state = 'running'
running: state = 'running'
waiting: state = 'ready'
queue: queue
kind: kind
worker: worker
claimed_at: started_at
requeue: update jobs set state = 'ready' where id = {job}
wake: notify jobs
"""
CLAIM = """
    update public.jobs set state = 'running', worker = %s, started_at = now()
    where id = (select id from public.jobs where state = 'ready' order by id limit 1 for update skip locked)
    returning id
"""
LEVELS = ("read committed", "repeatable read", "serializable")


class OwnQueue:
    def __init__(self, dsn, conn, folder, stack):
        self.dsn, self.conn, self.file, self.stack = dsn, conn, folder / "shop.yaml", stack
        self.in_background = stack.enter_context(ThreadPoolExecutor()).submit

    def install(self, text=FILE, dsn=None):
        self.file.write_text(text)
        self.target = GatedTarget.of_file(self.file)(self.conn)
        with connect(dsn or self.dsn) as conn:
            addition = type(self.target)(conn).addition(None)
        apply_sql(dsn or self.dsn, addition.name, addition.sql)

    def session(self, name="app", level="read committed", dsn=None):
        conn = psycopg.connect(dsn or self.dsn, application_name=name, autocommit=True, prepare_threshold=None)
        self.stack.callback(conn.close)
        if level != "read committed":
            conn.execute(f"set default_transaction_isolation = '{level}'")
        return conn

    def add(self, number=1):
        self.conn.execute("insert into jobs (kind) select 'send' from generate_series(1, %s)", [number])

    def fence(self, function="default", *, up=True):
        self.target.write({Setting("enabled", function): not up}, "test", "")

    def drained(self, function="default"):
        return self.target.drained([function], [])

    def age(self, by, where="true"):
        """As if that time had passed."""
        older = f"first_at = first_at - interval '{by}', seen_at = seen_at - interval '{by}'"
        self.conn.execute(f"update drydock_shop.seen set {older} where {where}")


def claim(session, worker="w"):
    return [job for (job,) in session.execute(CLAIM, [worker])]
