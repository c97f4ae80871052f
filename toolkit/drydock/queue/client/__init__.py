"""The typed clients. Each operation is one call of a SQL function, and is written once for both."""

from drydock.queue.client.async_client import AsyncClient
from drydock.queue.client.sync_client import Client

__all__ = ["AsyncClient", "Client"]
