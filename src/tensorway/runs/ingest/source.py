"""Opens what is to be imported as text, in bounded memory."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from tensorway.runs.errors import InvalidRowError
from tensorway.runs.text import plain
from tensorway.units import MIB, format_size

# A table or a JSON file is held in memory whole. A log is not, and has no limit.
MAX_CHARACTERS = 512 * MIB
MAX_ROWS = 2**20
MAX_VALUES = 30_000_000
MAX_ROW_CHARACTERS = 64 * MIB
# Real logs shrink to between a fifth and a fiftieth.
MAX_EXPANSION = 200


@dataclass(frozen=True)
class Source:
    path: Path
    """A regular file, which can be read twice."""
    name: str
    encoding: str | None = None

    @contextlib.contextmanager
    def open(self, *, exact: bool = False) -> Iterator[TextIO]:
        """Data must be read `exact`ly. A log holds whatever a job printed, and only its figures matter."""
        try:
            with self.path.open("rb") as raw:
                data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                encoding = self.encoding or json.detect_encoding(data.peek(4)[:4])
                with io.TextIOWrapper(data, encoding, "strict" if exact else "replace", "" if exact else None) as text:
                    yield text
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self.error(None, f"It is a damaged gzip file ({error}).") from None
        except UnicodeError as error:
            problem = f"It is not {self.encoding or 'UTF-8'} ({getattr(error, 'reason', error)})."
            raise self.error(None, f"{problem} Name its encoding, as in --encoding cp1252.") from None

    def head(self) -> str:
        with self.open() as file:
            return file.read(MIB)

    def blocks(self) -> Iterator[tuple[int, str]]:
        """About a MiB of whole lines at a time, with the number of the first. A longer line comes in pieces."""
        number, characters, most = 1, 0, max(MAX_CHARACTERS, MAX_EXPANSION * self.path.stat().st_size)
        with self.open() as file:
            while block := file.read(MIB) + file.readline(MIB):
                if (characters := characters + len(block)) > most:
                    problem = f"It unpacks to over {format_size(most)}, more than {MAX_EXPANSION} times its size."
                    raise self.error(None, f"{problem} If that is right, unpack it first.")
                yield number, block
                number += block.count("\n")

    def lines(self, holding: str = "") -> Iterator[tuple[int, str]]:
        """A log's numbered lines that are not blank, with their ends."""
        for first, block in self.blocks():
            if holding in block and not block.isspace():
                numbered = enumerate(io.StringIO(block), first)
                yield from ((number, line) for number, line in numbered if holding in line and not line.isspace())

    def check_size(self, separators: str, *, has_rows: bool) -> None:
        """Refuses what memory could not hold, before any of it is kept."""
        characters = values = 0
        for number, block in self.blocks():
            characters += len(block)
            values += sum(map(block.count, separators))
            for is_past, limit in [
                (characters > MAX_CHARACTERS, format_size(MAX_CHARACTERS)),
                (has_rows and number + block.count("\n", 0, -1) > MAX_ROWS, f"{MAX_ROWS:,} lines"),
                (values > MAX_VALUES, f"{MAX_VALUES:,} values"),
            ]:
                if is_past:
                    raise self.error(None, f"It holds over {limit}. Split it, and import the parts.")

    def rows(self) -> Iterator[str]:
        """A table's lines, each whole and with the end that it has."""
        with self.open(exact=True) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise self.error(number, f"It is over {format_size(MAX_ROW_CHARACTERS)}. Shorten its long texts.")
                yield line

    def error(self, line: int | None, problem: object) -> InvalidRowError:
        return InvalidRowError(f"{plain(self.name)}{f', line {line}' if line else ''}: {problem} Nothing was stored.")

    @contextlib.contextmanager
    def blamed(self, line: int | None) -> Iterator[None]:
        """Puts this file and line in front of a bad value's error."""
        try:
            yield
        except InvalidRowError as error:
            raise self.error(line, error) from None
