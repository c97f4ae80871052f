"""Concurrency limits, rate limits and fairness caps, as code declares them and as operators override them."""

from datetime import datetime
from typing import Literal

import msgspec

from drydock.db.identity import current_actor
from drydock.queue.client.call import Call, Operation, each, interval, invoke, nothing, query, value
from drydock.queue.job import Duration

Scope = Literal["concurrency", "rate", "fairness"]


class Limit(msgspec.Struct, frozen=True):
    """Amounts are running jobs or, for a rate, tokens a second."""

    scope: Scope
    key: str
    """For a fairness cap, the queue."""
    path: str | None
    declared: float | None
    declared_burst: float | None
    override: float | None
    override_burst: float | None
    revision: int
    changed_by: str | None
    changed_at: datetime | None
    reason: str | None

    @property
    def in_force(self) -> float | None:
        return self.declared if self.override is None else self.override


class Limits:
    @Operation
    def declare_concurrency_limit(self, key: str, max_running: int | None) -> Call[None]:
        """Cap the running jobs of a concurrency key, and of each key that adds `:something`. None withdraws it."""
        return Call(invoke("declare_concurrency_limit", key=key, max_running=max_running), nothing)

    @Operation
    def declare_rate_limit(
        self, key: str, tokens: float | None, per: Duration = "1s", *, burst: float | None = None
    ) -> Call[None]:
        """Give a rate key a bucket of `burst` tokens, by default `tokens`, that gains `tokens` in each `per`."""
        return Call(
            invoke("declare_rate_limit", key=key, tokens=tokens, per=interval(per, "per"), burst=burst), nothing
        )

    @Operation
    def declare_fairness(self, queue: str, path: str, max_running: int | None) -> Call[None]:
        """Cap a queue's running jobs for each value at a dotted path of the payload."""
        return Call(invoke("declare_fairness", queue=queue, path=path, max_running=max_running), nothing)

    @Operation
    def override_limit(
        self,
        scope: Scope,
        key: str,
        amount: float | None,
        *,
        per: Duration = "1s",
        burst: float | None = None,
        reason: str | None = None,
    ) -> Call[int]:
        """Set a limit that wins over whatever code declares, until None clears it. Returns the new revision."""
        statement = invoke(
            "override_limit", scope=scope, key=key, amount=amount, per=interval(per, "per"), burst=burst,
            actor=current_actor(), reason=reason,
        )  # fmt: skip
        return Call(statement, value)

    @Operation
    def list_limits(self) -> Call[list[Limit]]:
        """Every limit that is declared or overridden."""
        text = "select * from drydock.limits where coalesce(override, declared) is not null order by scope, key"
        return Call(query(text), each(Limit))
