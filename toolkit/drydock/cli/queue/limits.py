"""`drydock limit`: operators' overrides of concurrency limits, rate limits and fairness caps."""

import shlex
from typing import Annotated, cast, get_args

import typer

from drydock.cli.common import Common
from drydock.cli.output import Rows
from drydock.cli.queue.common import Reason, who_and_why
from drydock.db.errors import InvalidInputError
from drydock.engine.language.values import to_choice
from drydock.queue.client import Client
from drydock.queue.client.operations.limits import Limit, Scope
from drydock.wording import suggest

app = typer.Typer(no_args_is_help=True, help="List and override concurrency limits, rate limits and fairness caps.")

ScopeName = Annotated[str, typer.Argument(metavar="SCOPE", help="concurrency, rate or fairness.")]
Key = Annotated[
    str, typer.Argument(metavar="KEY", help="The jobs' key or its part before a colon; for fairness, the queue.")
]


@app.command("list")
def list_limits(common: Common) -> None:
    """Show each limit as code declared it and as it was overridden."""
    with Client(common.dsn) as client:
        limits = client.list_limits()
    headers = ("Scope", "Key", "In force", "Declared", "Overridden")
    common.report(limits, Rows(headers, map(_row, limits), "There are no limits."))


@app.command("set")
def set_limit(
    scope: ScopeName,
    key: Key,
    amount: Annotated[
        float, typer.Argument(metavar="AMOUNT", help="Running jobs, or for a rate, tokens. 0 stops them.")
    ],
    per: Annotated[str | None, typer.Option(metavar="DURATION", help="A rate's period. By default 1s.")] = None,
    burst: Annotated[float | None, typer.Option(metavar="N", help="A rate's bucket. By default AMOUNT.")] = None,
    reason: Reason = None,
    *,
    common: Common,
) -> None:
    """Override a limit. It wins over what code declares, through deploys, until it is cleared."""
    chosen = _scope(scope)
    if chosen != "rate" and (per is not None or burst is not None or not amount.is_integer()):
        raise InvalidInputError(f"A {chosen} limit is a whole number of running jobs, with no --per or --burst.")
    with Client(common.dsn) as client:
        known = _limits(client, chosen)
        client.override_limit(chosen, key, amount, per="1s" if per is None else per, burst=burst, reason=reason)
        before, after = known.get(key), _limits(client, chosen).get(key)
    inherited = before or known.get(key.partition(":")[0])
    common.report(
        {"before": before, "after": after},
        f"The {chosen} limit of {key} is {_in_force(after)}; it was {_in_force(inherited)}.",
        f"No code declares this key. {suggest(key, known, 'key')}" if known and not inherited else "",
        f"It stays so until you run: {shlex.join(['drydock', 'limit', 'clear', chosen, key])}",
    )


@app.command()
def clear(scope: ScopeName, key: Key, reason: Reason = None, *, common: Common) -> None:
    """Remove an override, so that what code declares holds again."""
    chosen = _scope(scope)
    with Client(common.dsn) as client:
        known = _limits(client, chosen)
        if key not in known:
            raise InvalidInputError(f"There is no {chosen} limit for {key}.", suggest(key, known, "key"))
        client.override_limit(chosen, key, None, reason=reason)
        left = _limits(client, chosen)
    in_force = left.get(key) or left.get(key.partition(":")[0])
    said = f"The {chosen} limit of {key} is {_in_force(in_force)}; it was {_in_force(known[key])}."
    common.report({"before": known[key], "after": left.get(key)}, said)


def _scope(name: str) -> Scope:
    return cast(Scope, to_choice(name, get_args(Scope)))


def _limits(client: Client, scope: Scope) -> dict[str, Limit]:
    return {limit.key: limit for limit in client.list_limits() if limit.scope == scope}


def _in_force(limit: Limit | None) -> str:
    return _amount(limit, limit.in_force, limit.override_burst or limit.declared_burst) if limit else "none"


def _row(limit: Limit) -> tuple[object, ...]:
    declared = _amount(limit, limit.declared, limit.declared_burst)
    return limit.scope, limit.key, _in_force(limit), declared, "" if limit.override is None else who_and_why(limit)


def _amount(limit: Limit, amount: float | None, burst: float | None) -> str:
    if amount is None:
        return "none"
    if limit.scope != "rate":
        return f"{amount:,.0f} running" + (f" per {limit.path}" if limit.path else "")
    # The shortest unit that gives a whole number is most likely the one that was typed.
    rates = [(round(amount * seconds, 6), unit) for unit, seconds in (("s", 1), ("m", 60), ("h", 3600), ("d", 86400))]
    tokens, unit = next((rate for rate in rates if rate[0].is_integer()), (amount, "s"))
    return f"{tokens:,.10g}/{unit}" + (f" (burst {burst:,.10g})" if burst and amount else "")
