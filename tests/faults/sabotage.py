"""Takes one safeguard out of a scratch database, to show that the judge notices."""

from drydock.db.connect import connect

SABOTAGES = {
    "fence": ("_open_queues", "if state is distinct", "state := 'active'; if state is distinct"),
    "token": (
        "complete_many",
        "and j.token = sorted_tokens[width_bucket(j.id, sorted_ids)]",
        "and j.token is not null",
    ),
}


def sabotage(dsn, name):
    function, safeguard, instead = SABOTAGES[name]
    with connect(dsn) as conn:
        [(source,)] = conn.execute("select pg_get_functiondef(%s::regproc)", [f"drydock.{function}"]).fetchall()
        assert source.count(safeguard) == 1, f"{function} has changed"
        conn.execute(source.replace(safeguard, instead))
