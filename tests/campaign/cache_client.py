"""One client of the cache's campaign. Each thread writes its own keys, reads everyone's, and judges each answer.

A value holds its count, and all its other bytes follow from that and its key. Once a write is acknowledged, its count
goes on a board that the clients share, and no read that begins later may give a lower one.
"""

import contextlib
import faulthandler
import logging
import mmap
import os
import random
import sys
import threading
import time
import traceback
import zlib
from pathlib import Path

import tensorway
from tensorway import Status

THREADS = 2
KEYS = 60  # for each thread
SIZES = (16, 100, 4096, 30_000, 73_728, 300_000)
# Calls are timed in ticks of a thread that sleeps, so time in which the whole process could not run does not count.
TICK = 0.05
# The timeout bounds each wait without progress. One call may wait for another thread, a dial, both halves of the
# move to UCX, the node, and a new roster, and may be tried again.
MAX_CALL_TIMEOUTS = 8

# A thread's row of the board: these, and then the floor of each key.
LIFE, TICKS, LONGEST_CALL, QUOTA, CHECKED, HITS, FLOORS = range(7)
ROW = FLOORS + KEYS

_NOISE = random.Random(0).randbytes(2 * max(SIZES))


def open_board(path):
    with Path(path).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")


def make_value(key, count):
    mark = zlib.crc32(f"{key} {count}".encode())
    start = mark % max(SIZES)
    return count.to_bytes(8, "little") + _NOISE[start : start + SIZES[(mark >> 20) % len(SIZES)] - 8]


def judge(key, found, floor):
    """What is wrong with a value that was read, if anything."""
    count = int.from_bytes(found[:8], "little")
    if found != make_value(key, count):
        return f"wrong or torn bytes: {key}"
    return f"revived value: {key} went back from {floor} to {count}" if count < floor else None


class Worker:
    def __init__(self, cache, board, row, chance, *, is_lossless):
        self.cache, self.board, self.row, self.chance, self.is_lossless = cache, board, row, chance, is_lossless
        self.count = 0
        self.stored = set()  # the keys whose last write was a put, and was acknowledged
        self.call_began = None

    def run(self):
        # Its last life's keys would otherwise pile up, and force evictions.
        left = [f"{self.row}/{self.board[self.row + LIFE] - 2}/{number}" for number in range(KEYS)]
        while self.is_lossless and Status.UNAVAILABLE in self.call(self.cache.delete, left):
            time.sleep(0.01)
        while True:
            writes, is_own = self.chance.random() < 0.4, self.chance.random() < 0.3
            row = self.row if writes or is_own else self.chance.randrange(len(self.board) // ROW) * ROW
            places = [row + FLOORS + number for number in self.chance.sample(range(KEYS), self.chance.randint(1, 8))]
            # Promise 3 orders the writes of one client only, so each life of a client has keys of its own.
            life, floors = self.board[row + LIFE], [self.board[place] for place in places]
            keys = [f"{row}/{life}/{place - row - FLOORS}" for place in places]
            if life % 2 or self.board[row + LIFE] != life:
                continue
            statuses = self.write(keys, places) if writes else self.read(keys, floors)
            answered = sum(status in (Status.OK, Status.MISS) for status in statuses)
            self.board[self.row + CHECKED] += answered
            # Past its quota it only strolls, and leaves the CPU to those that are starting or recovering.
            if not answered or self.board[self.row + CHECKED] >= self.board[self.row + QUOTA]:
                time.sleep(TICK)

    def write(self, keys, places):
        self.count += 1
        self.stored -= set(keys)
        if deletes := self.count % 9 == 0:
            results = self.call(self.cache.delete, keys)
        else:
            results = self.call(self.cache.put, keys, [make_value(key, self.count) for key in keys])
        for key, place, status in zip(keys, places, results, strict=True):
            if status in (Status.OK, Status.MISS):
                self.board[place] = self.count
            if status and not deletes:
                self.stored.add(key)
        return results

    def read(self, keys, floors):
        if self.chance.random() < 0.5:
            values = [bytearray(size) for size in self.call(self.cache.exists, keys).sizes]
            statuses = self.call(self.cache.get_into, keys, values)
        else:
            try:
                values = self.call(self.cache.get, keys)
            except tensorway.UnavailableError:
                return []
            statuses = [Status.MISS if found is None else Status.OK for found in values]
        for key, found, floor, status in zip(keys, values, floors, statuses, strict=True):
            if status and (fault := judge(key, found, floor)):
                convict(fault)
            if status == Status.MISS and self.is_lossless and key in self.stored:
                convict(f"lost value: {key}")
            self.board[self.row + HITS] += bool(status)
        return statuses

    def call(self, method, *arguments):
        self.call_began = self.board[self.row + TICKS]
        try:
            return method(*arguments)
        finally:
            self.call_began = None

    def tick(self, timeout):
        self.board[self.row + TICKS] += 1
        if (began := self.call_began) is not None:
            ticks = self.board[self.row + TICKS] - began
            self.board[self.row + LONGEST_CALL] = max(ticks, self.board[self.row + LONGEST_CALL])
            if ticks * TICK > MAX_CALL_TIMEOUTS * timeout:
                faulthandler.dump_traceback()
                convict(f"call past its deadline: {ticks * TICK:.1f} s with a timeout of {timeout} s")


def convict(fault):
    print(fault, flush=True)
    os._exit(3)


def main(address, transport, board_path, number, seed, terms, timeout):
    logging.disable(logging.WARNING)
    threading.excepthook = lambda caught: convict("".join(traceback.format_exception(caught.exc_value)))
    parent, board, cache = os.getppid(), open_board(board_path), None
    while cache is None:
        with contextlib.suppress(tensorway.TensorwayError):
            cache = tensorway.connect(address, transport=transport, timeout=float(timeout))
        time.sleep(0.01)
    rows = [(int(number) * THREADS + thread) * ROW for thread in range(THREADS)]
    workers = [
        Worker(cache, board, row, random.Random(f"{seed} {row}"), is_lossless=terms == "lossless") for row in rows
    ]
    for worker in workers:
        threading.Thread(target=worker.run, daemon=True).start()
    while os.getppid() == parent:
        time.sleep(TICK)
        for worker in workers:
            worker.tick(float(timeout))


if __name__ == "__main__":
    main(*sys.argv[1:])
