"""Counts a process's calls of the cache, so that a fault can be put before any one of them."""

import contextlib
import itertools
import os
import signal
import threading
import traceback
from unittest import mock

from tensorway import Cache

WRITES = ("put", "delete")
READS = ("get", "get_into", "exists")


@contextlib.contextmanager
def before_call(number, fault, calls=WRITES):
    """Runs `fault` before this thread's call of that number, from 0. Gives a list, which then holds the call's name."""
    counter, thread, happened = itertools.count(), threading.current_thread(), []

    def counted(name):
        call = getattr(Cache, name)

        def wrapper(*arguments, **options):
            if threading.current_thread() is thread and not happened and next(counter) == number:
                happened.append(name)
                fault()
            return call(*arguments, **options)

        return wrapper

    with mock.patch.multiple(Cache, **{name: counted(name) for name in calls}):
        yield happened


def fork(work):
    """Returns the child's id. A new program would take longer to import torch than to do the rest."""
    if child := os.fork():
        return child
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def was_killed(child):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def die():
    os.kill(os.getpid(), signal.SIGKILL)
