"""Long native calls run in a thread of their own, since only a waiting main thread sees Ctrl-C."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def started(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one does not keep the interpreter from exiting."""
    future: Future[T] = Future()
    threading.Thread(target=settle, args=(future, work), name="anekit", daemon=True).start()
    return future


def settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:  # noqa: BLE001  (whoever waits gets it)
        future.set_exception(error)


def interruptibly(work: Callable[[], T]) -> T:
    """After Ctrl-C the work goes on to its end, and its result is dropped."""
    return started(work).result()
