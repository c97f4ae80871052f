"""The event loop that `async def` handlers and hooks share. Nothing of the worker's own runs on it."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Coroutine


def run_loop(
    loop: asyncio.AbstractEventLoop, closed: threading.Event, last: Callable[[], Coroutine[None, None, None]]
) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        asyncio.set_event_loop(runner.get_loop())
        while not closed.is_set():
            # sys.exit() in a task that a handler started ends run_forever, and must not end the other handlers.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()
        # A stop that is still in line would cut `last` short.
        with contextlib.suppress(RuntimeError):
            runner.run(asyncio.sleep(0))
        runner.run(last())


def await_on(loop: asyncio.AbstractEventLoop, call: Awaitable[object]) -> object:
    """From another thread. Whatever `call` raises is raised here, CancelledError and SystemExit included."""

    async def caught() -> tuple[object, BaseException | None]:
        try:
            return await call, None
        except BaseException as error:
            return None, error

    result, error = asyncio.run_coroutine_threadsafe(caught(), loop).result()
    if error is not None:
        raise error
    return result
