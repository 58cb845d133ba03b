"""JSON Lines: one object on each line, in UTF-8."""

import codecs
import json
from collections.abc import Iterator

from xxhash import xxh3_64_intdigest

from tensorway.shards.format import index, names, tar
from tensorway.shards.format.stream import UNPACK_IT, Damage, Stream
from tensorway.units import MIB, format_size

MAX_LINE_BYTES = 256 * MIB
# A few bytes can unpack to so many short lines that indexing would take hours to reach the limit on size.
MAX_LINES_PER_PACKED_BYTE = 10
ALWAYS_UNPACKED_LINES = 1_000_000
# Rows that each have names of their own would make the index as large as the data.
MAX_NOTED_COLUMNS = 4096

_LAYOUT = (names.JSON_ROW,)
_REMEDY = "Mend or remove the line; JSONL has one JSON object on each line, in UTF-8"
_ARRAY_REMEDY = "JSONL has one JSON object on each line; jq -c '.[]' turns an array of them into that"


def scan(stream: Stream) -> index.Index:
    builder, columns, parse = index.Builder(), set[str](), json.JSONDecoder().decode
    for number, offset, line in _lines(stream):
        # Files that were joined by `cat` can have a byte-order mark on any line.
        rest = line.removeprefix(codecs.BOM_UTF8).lstrip()
        if not (text := rest.rstrip()):
            continue
        if text.startswith(b"["):
            raise Damage(f"line {number}", "it starts an array, and not an object", _ARRAY_REMEDY)
        try:
            row = parse(text.decode())
        except UnicodeDecodeError:
            raise Damage(f"line {number}", "it is not UTF-8", "Save the file as UTF-8, as iconv can") from None
        except (ValueError, RecursionError) as error:
            problem = f"{error.msg}, at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise Damage(f"line {number}", f"it is not JSON ({problem})", _REMEDY) from None
        if type(row) is not dict:
            raise Damage(f"line {number}", "it holds a single value, and not an object", _REMEDY)
        if len(columns) < MAX_NOTED_COLUMNS or names.KEY in row:
            columns.update(row if len(columns) < MAX_NOTED_COLUMNS else [names.KEY])
        builder.add(b"", _LAYOUT, [len(line) - len(rest), len(text), xxh3_64_intdigest(text)], offset)
    size = stream.position
    return builder.finish(
        format="jsonl", data_bytes=size, columns=sorted(columns), probe_offset=max(size - tar.BLOCK, 0)
    )


def _lines(stream: Stream) -> Iterator[tuple[int, int, bytes]]:
    """Each line's number, offset and bytes."""
    number, offset, pending = 1, 0, list[bytes]()
    while block := stream.read(MIB):
        *lines, unfinished = block.split(b"\n")
        if sum(map(len, pending)) + len(lines[0] if lines else block) > MAX_LINE_BYTES:
            raise Damage(f"line {number}", f"it is longer than {format_size(MAX_LINE_BYTES)}, the limit", _REMEDY)
        if number + len(lines) > ALWAYS_UNPACKED_LINES + MAX_LINES_PER_PACKED_BYTE * stream.file.tell():
            problem = f"it unpacks to over {MAX_LINES_PER_PACKED_BYTE} lines for each byte, the limit"
            raise Damage(f"line {number}", problem, UNPACK_IT)
        if lines:
            lines[0], pending = b"".join([*pending, lines[0]]), []
        pending.append(unfinished)
        for line in lines:
            yield number, offset, line
            number, offset = number + 1, offset + len(line) + 1
    yield number, offset, b"".join(pending)
