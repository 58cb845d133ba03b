"""Runs a call's parts side by side, on threads that sleep between calls."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from tensorway.cache.client.kept_errors import detached

MAX_THREADS = 64

Item = TypeVar("Item")
Result = TypeVar("Result")

_idle: list[queue.SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


def fan_out(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result | Exception]:
    """Returns each item's result or error. Even on Ctrl-C, it returns only once no thread is at work on them."""
    results: dict[int, Result | Exception] = {}
    left = list(reversed(range(len(items))))
    # One lock for each thread, held while it may be at work.
    at_work: list[threading.Lock] = []

    def drain() -> None:
        while True:
            try:
                number = left.pop()
            except IndexError:
                return
            try:
                results[number] = work(items[number])
            except Exception as error:
                results[number] = detached(error)

    def help_out() -> None:
        lock = threading.Lock()
        with lock:
            # Listed before it takes an item, so a helper that comes late is not waited for, and finds none.
            at_work.append(lock)
            drain()

    try:
        for _ in range(min(len(items), MAX_THREADS) - 1):
            _hand_over(help_out)
        drain()
    finally:
        _await_all(left, at_work)
    return [results[number] for number in range(len(items))]


def in_background(work: Callable[..., None], *arguments: object) -> None:
    """`work` must not raise."""
    _hand_over(lambda: work(*arguments))


def _await_all(left: list[int], locks: list[threading.Lock]) -> None:
    interruption = None
    while True:
        try:
            left.clear()
            for lock in locks:
                with lock:
                    pass
            break
        except BaseException as error:
            interruption = error
    if interruption:
        raise interruption


def _hand_over(job: Callable[[], None]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        try:
            threading.Thread(target=_serve, args=(inbox,), name="tensorway-fan-out", daemon=True).start()
        except RuntimeError:
            return  # With no thread to be had, the caller does the work.
    inbox.put(job)


def _serve(inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)
