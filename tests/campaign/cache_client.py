"""One client of the cache's campaign. Each thread writes its own keys, reads everyone's, and judges each answer.

A value holds its count, and all its other bytes follow from that and its key. Once a write is acknowledged, its count
goes on a board that the clients share, and no read that begins later may give a lower one. Under a
write-once key any whole value is right, so there only a delete counts, and only on a lone node.
"""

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

# Each client's transport, and whether its keys are write-once.
CLIENTS = [(transport, is_write_once) for is_write_once in (False, True) for transport in ("shm", "tcp", "ucx")]
THREADS = 2
KEYS = 60  # for each thread
PINNABLE = 3  # the first of those
SIZES = (16, 100, 4096, 30_000, 73_728, 300_000)
# Calls are timed in ticks of a thread that sleeps, so time in which the whole process could not run does not count.
TICK = 0.05
# The timeout bounds each wait without progress. One call may wait for another thread, a dial, both halves of the
# move to UCX, the node, and a new member list, and may be tried again.
MAX_CALL_TIMEOUTS = 8
# A write-once key misses while the nodes that have it are down, and no fault lasts this long.
MAX_ABSENT_TIMEOUTS = 60

# A thread's row of the board: these, and then the floor of each key.
LIFE, TICKS, LONGEST_CALL, QUOTA, CHECKED, HITS, PINS, FLOORS = range(8)
ROW = FLOORS + KEYS
# The weights' board: the last version that was acknowledged, how many were loaded, and how many should be.
PUBLISHED, LOADED, WANTED = range(3)

_NOISE = random.Random(0).randbytes(2 * max(SIZES))


def open_board(path):
    with Path(path).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")


def rows_of(client):
    return [(client * THREADS + thread) * ROW for thread in range(THREADS)]


def stroll(is_needed):
    """A client that has done its share goes on slowly, and leaves the CPU to those that are starting or recovering."""
    for _ in range(5):
        if not is_needed():
            time.sleep(2 * TICK)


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
    """`keeps` is what may never be lost: "values", "pins", "replicated pins" or "nothing"."""

    def __init__(self, board, row, chance, *, is_write_once, keeps, timeout):
        self.cache, self.board, self.row, self.chance = None, board, row, chance
        self.is_write_once, self.keeps, self.timeout = is_write_once, keeps, timeout
        self.is_alone = keeps in ("values", "pins")
        alike = [number for number, client in enumerate(CLIENTS) if client[1] == is_write_once]
        self.rows_alike = [row for number in alike for row in rows_of(number)]
        self.count = 0
        self.stored, self.pinned = set(), set()  # the keys for which that was acknowledged, and has not been undone
        self.call_began = None

    def run(self, cache):
        self.cache = cache
        # Its last life's keys would otherwise pile up, and force evictions or take all the room for pins.
        left = [f"{self.row}/{self.board[self.row + LIFE] - 2}/{number}" for number in range(KEYS)]
        while Status.UNAVAILABLE in self.call(self.cache.delete, left):
            time.sleep(TICK)
        while True:
            writes, is_own = self.chance.random() < 0.4, self.chance.random() < 0.3
            pins = writes and self.chance.random() < 0.1
            row = self.row if writes or is_own else self.chance.choice(self.rows_alike)
            among = range(PINNABLE if pins else KEYS)
            numbers = self.chance.sample(among, self.chance.randint(1, min(len(among), 8)))
            places = [row + FLOORS + number for number in numbers]
            # Promise 3 orders the writes of one client only, so each life of a client has keys of its own.
            life, floors = self.board[row + LIFE], [self.board[place] for place in places]
            keys = [f"{row}/{life}/{number}" for number in numbers]
            if life % 2 or self.board[row + LIFE] != life:
                continue
            statuses = self.write(keys, places, pins) if writes else self.read(keys, floors)
            answered = sum(status in (Status.OK, Status.MISS) for status in statuses)
            self.board[self.row + CHECKED] += answered
            stroll(lambda: self.board[self.row + CHECKED] < self.board[self.row + QUOTA])
            if not answered:
                time.sleep(TICK)

    def write(self, keys, places, pins):
        self.count += 1
        deletes = self.count % 9 == 0
        if deletes or not self.is_write_once:
            self.stored -= set(keys)
            self.pinned -= set(keys)
        if deletes:
            results = self.call(self.cache.delete, keys)
        else:
            results = self.call(self.cache.put, keys, [make_value(key, self.count) for key in keys], pin=pins)
        for key, place, status in zip(keys, places, results, strict=True):
            if status in (Status.OK, Status.MISS) and (not self.is_write_once or (deletes and self.is_alone)):
                self.board[place] = self.count
            if status and not deletes:
                self.stored.add(key)
                if pins:
                    self.pinned.add(key)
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
            if self.must_have(key):
                if status == Status.MISS and not self.comes_back(key):
                    convict(f"lost {'pin' if key in self.pinned else 'value'}: {key}")
                self.board[self.row + PINS] += bool(status) and key in self.pinned
            self.board[self.row + HITS] += bool(status)
        return statuses

    def must_have(self, key):
        # In a cluster, a plain key is dropped when it changes owner, pinned or not.
        keeps_pins = self.is_alone or (self.keeps == "replicated pins" and self.is_write_once)
        return key in self.stored if self.keeps == "values" else keeps_pins and key in self.pinned

    def comes_back(self, key):
        deadline = self.board[self.row + TICKS] + MAX_ABSENT_TIMEOUTS * self.timeout / TICK
        while not self.is_alone and self.board[self.row + TICKS] < deadline:
            if self.call(self.cache.exists, [key]).ok:
                return True
            time.sleep(TICK)
        return False

    def call(self, method, *arguments, **options):
        self.call_began = self.board[self.row + TICKS]
        try:
            return method(*arguments, **options)
        finally:
            self.call_began = None

    def tick(self):
        self.board[self.row + TICKS] += 1
        if (began := self.call_began) is not None:
            ticks = self.board[self.row + TICKS] - began
            self.board[self.row + LONGEST_CALL] = max(ticks, self.board[self.row + LONGEST_CALL])
            if ticks * TICK > MAX_CALL_TIMEOUTS * self.timeout:
                faulthandler.dump_traceback()
                convict(f"call past its deadline: {ticks * TICK:.1f} s with a timeout of {self.timeout} s")


def convict(fault):
    print(fault, flush=True)
    os._exit(3)


def start(workers, address, **options):
    cache = None
    while cache is None:
        try:
            cache = tensorway.connect(address, **options)
        except tensorway.TensorwayError:
            time.sleep(TICK)
    for worker in workers:
        threading.Thread(target=worker.run, args=[cache], daemon=True).start()


def main():
    logging.disable(logging.WARNING)
    threading.excepthook = lambda caught: convict("".join(traceback.format_exception(caught.exc_value)))
    number, address, folder, seed, keeps, timeout = sys.argv[1:]
    board, (transport, is_write_once) = open_board(Path(folder, "board")), CLIENTS[int(number)]
    terms = {"is_write_once": is_write_once, "keeps": keeps, "timeout": float(timeout)}
    workers = [Worker(board, row, random.Random(f"{seed} {row}"), **terms) for row in rows_of(int(number))]
    options = {"transport": transport, "timeout": float(timeout), "write_once": is_write_once}
    options |= {"replicas": 2} if is_write_once else {}
    threading.Thread(target=start, args=[workers, address], kwargs=options, daemon=True).start()
    while True:
        time.sleep(TICK)
        for worker in workers:
            worker.tick()
