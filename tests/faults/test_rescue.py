import uuid
from contextlib import closing

from drydock import App
from drydock.db.connect import connect
from drydock.db.server import LocalServer
from drydock.migrate.install import install
from tests.support.waiting import scalar, wait_until, wait_until_blocked_by
from tests.support.workers import Fleet, Jobs


def test_250_orphans_all_complete_though_postgresql_crashes_during_their_rescue(local_server):
    app = App()
    app.job("a")(lambda job: None)
    with LocalServer(durable=True) as server:
        install(dsn := server.dsn())
        with connect(dsn) as conn, closing(connect(dsn)) as holder, Fleet(dsn, conn) as serve:
            Jobs(conn).add_all([{"kind": "a"}] * 250)
            dead = uuid.uuid4()
            conn.execute("select drydock.register_worker(%s, 'w', 'mail', 'v1', '{default}', '{a}', '100 ms')", [dead])
            conn.execute("select drydock.claim(%s, 250)", [dead])
            conn.execute("update drydock.settings set max_maintenance_batch = 100")
            wait_until(lambda: scalar(conn, "select max(lease_expires_at) < now() from drydock.jobs"))
            assert scalar(conn, "select drydock.rescue()") == 100

            # The next batch has locked its jobs when it comes to this table.
            holder.execute("begin; lock drydock.past_claim in exclusive mode")
            serve(app)
            wait_until_blocked_by(conn, holder)
            server.stop("immediate")
            server.start()

            with connect(dsn) as after:
                Jobs(after).wait_for_count("completed", 250)
                assert after.execute("select distinct crashes, failures from drydock.jobs").fetchall() == [(1, 0)]
