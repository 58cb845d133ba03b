"""One client of the cache's campaign. It writes its own keys, reads everyone's, and checks each answer as it comes.

A value names its key and its count, from which all its bytes follow. Once a write is acknowledged, its count goes on a
board that the clients share, and no read that begins later may give a lower one.
"""

import mmap
import os
import random
import struct
import sys
import time
from pathlib import Path

import tensorway
from support import value
from tensorway import Status

KEYS = 200
SIZES = (16, 100, 4096, 30_000, 73_728, 300_000)
TIMEOUT = 1.0
# A row of the board: these, and then the floor of each key.
LIFE, CHECKED, HITS, FLOORS = range(4)
ROW = FLOORS + KEYS


def open_board(path):
    with Path(path).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")


def make_value(key, count):
    return struct.pack("<Q", count) + value((key, count), SIZES[count * 7919 % len(SIZES)] - 8)


def judge(key, found, floor):
    """What is wrong with a value that was read, if anything."""
    count = int.from_bytes(found[:8], "little")
    if found != make_value(key, count):
        return f"wrong or torn bytes for {key}"
    return f"{key} went back from {floor} to {count}" if count < floor else None


def main(address, transport, board_path, me, seed):
    board, chance = open_board(board_path), random.Random(seed)
    mine, count = int(me) * ROW, 0
    while True:
        try:
            cache = tensorway.connect(address, transport=transport, timeout=TIMEOUT)
            break
        except tensorway.UnavailableError:
            time.sleep(0.1)
    while True:
        row = mine if (writes := chance.random() < 0.4) else chance.randrange(len(board) // ROW) * ROW
        numbers = chance.sample(range(KEYS), chance.randint(1, 8))
        # Promise 3 orders the writes of one client only, so each life of a client has keys of its own.
        life, floors = board[row + LIFE], [board[row + FLOORS + number] for number in numbers]
        keys = [f"{row}/{life}/{number}" for number in numbers]
        if board[row + LIFE] != life:
            continue
        if writes:
            count += 1
            results = cache.put(keys, [make_value(key, count) for key in keys]) if count % 9 else cache.delete(keys)
            for number, status in zip(numbers, results, strict=True):
                if status in (Status.OK, Status.MISS):
                    board[row + FLOORS + number] = count
        else:
            buffers = [bytearray(size) for size in cache.exists(keys).sizes]
            for key, buffer, floor, status in zip(keys, buffers, floors, cache.get_into(keys, buffers), strict=True):
                if status and (fault := judge(key, bytes(buffer), floor)):
                    print(fault, flush=True)
                    os._exit(3)
                board[mine + HITS] += bool(status)
        board[mine + CHECKED] += len(keys)


if __name__ == "__main__":
    main(*sys.argv[1:])
