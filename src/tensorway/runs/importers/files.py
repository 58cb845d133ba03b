"""Opens what is to be imported as lines of text, in bounded memory."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from tensorway.runs.errors import InvalidRowError
from tensorway.runs.text import plain
from tensorway.units import MIB, format_size

MAX_ROW_CHARACTERS = 64 * MIB


@dataclass(frozen=True)
class Source:
    path: Path
    """A regular file, which can be read twice."""
    name: str
    encoding: str | None = None

    @contextlib.contextmanager
    def open(self, *, newline: str | None = None) -> Iterator[TextIO]:
        """A byte that the encoding lacks becomes a surrogate, for each reader to ignore or refuse."""
        try:
            with self.path.open("rb") as raw:
                data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                encoding = self.encoding or json.detect_encoding(data.peek(4)[:4])
                errors = "replace" if encoding.lower().startswith(("utf-16", "utf-32")) else "surrogateescape"
                with io.TextIOWrapper(data, encoding, errors, newline) as text:
                    yield text
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self.error(None, f"It is a damaged gzip file ({error}).") from None
        except UnicodeError as error:
            raise self.error(None, f"It is not {self.encoding} ({error}). Name another --encoding.") from None

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines with their ends. One over a MiB, such as a log's progress bar, comes in pieces."""
        number = 1
        with self.open() as file:
            while line := file.readline(MIB):
                yield number, line
                number += line[-1] == "\n"

    def rows(self) -> Generator[str, None, None]:
        """A table's lines, each whole and with the end that it has."""
        with self.open(newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise self.error(number, f"It is over {format_size(MAX_ROW_CHARACTERS)}. Shorten its long texts.")
                yield line

    def blocks(self) -> Iterator[tuple[int, str]]:
        """About a MiB of whole lines at a time, with the number of the first: a pattern scans these much faster."""
        number = 1
        with self.open() as file:
            while block := file.read(MIB) + file.readline(MIB):
                yield number, block
                number += block.count("\n")

    def error(self, line: int | None, problem: object) -> InvalidRowError:
        return InvalidRowError(f"{plain(self.name)}{f', line {line}' if line else ''}: {problem} Nothing was stored.")

    @contextlib.contextmanager
    def blamed(self, line: int | None) -> Iterator[None]:
        """Puts this file and line in front of a bad value's error."""
        try:
            yield
        except InvalidRowError as error:
            raise self.error(line, error) from None
