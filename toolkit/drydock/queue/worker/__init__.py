"""The worker. Each of its concerns has a thread, so that none can hold up another.

A job passes through `claiming`, `running` and `recording`. Beside them run the heartbeat, the listener and upkeep.
`lifecycle` starts and stops them all.
"""

from drydock.queue.worker.lifecycle import Worker

__all__ = ["Worker"]
