"""The worker. Each of its concerns has a thread, so that none can hold up another.

claimer -> runner (event loop and handler threads) -> recorder, beside heartbeat, listener, upkeep and hooks.
"""

from drydock.queue.worker.lifecycle import Worker

__all__ = ["Worker"]
