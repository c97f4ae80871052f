"""The typed clients. Each operation is one call of a SQL function, and is written once for both."""

from drydock.queue.client.awaiting import AsyncClient
from drydock.queue.client.blocking import Client

__all__ = ["AsyncClient", "Client"]
