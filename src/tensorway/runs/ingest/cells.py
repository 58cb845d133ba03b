"""Numbers and dates as spreadsheets write them. What could be read two ways is settled by others, or refused."""

import contextlib
import re
import warnings
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from dateutil import parser


class CellError(Exception):
    """The rest of a sentence that starts with the column and the cell."""


SHARE_UNITS = {"%": "0.01", "percent": "0.01"}
TIME_UNITS = {"s": "1", "sec": "1", "seconds": "1", "min": "60", "h": "3600", "ms": "1e-3", "ns": "1e-9"}
TIME_UNITS |= dict.fromkeys(["us", "\xb5s", "\u03bcs"], "1e-6")
UNITS = SHARE_UNITS | TIME_UNITS
_DURATION = re.compile(r"(\d{1,9}):([0-5]\d):([0-5]\d(?:[.,]\d{1,9})?)")
_NUMBER = re.compile(
    rf"([-+]?)([\d.,][\d.,' \u2019\xa0\u202f\u2009]{{0,60}}?)(e[-+]?\d{{1,3}})?\s*({'|'.join(UNITS)})?", re.IGNORECASE
)
# Most cells are of these kinds, and need no second reading once the point is known to be the decimal mark.
_WHOLE = re.compile(r"[0-9]{1,30}")
_PLAIN = re.compile(r"[0-9]{1,30}\.[0-9]{1,30}")
_OTHER_MARK = {".": ",", ",": "."}
# For each decimal mark: digits grouped in threes or in India's way, or not at all; then a fraction.
_DIGITS = {
    mark: re.compile(rf"([1-9]\d{{0,2}}(?:[{other} ]\d{{2,3}})*[{other} ]\d{{3}}|\d*)(?:[{mark}](\d*))?")
    for mark, other in _OTHER_MARK.items()
}
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])\s?(\d{1,2})\2\s?(\d{4}|\d{2})(?!\d)")
DAY_COUNT = re.compile(r"[3-6]\d{4}([.,]\d*)?")
"""A spreadsheet's date, from 1982 to 2091."""


def _readings(cell: str) -> tuple[dict[str, Decimal], str | None]:
    """The cell's value under each decimal mark that fits it, and its unit."""
    match = _NUMBER.fullmatch(cell.replace("\u2212", "-"))
    if not match:
        return {}, None
    sign, body, exponent, unit = match.groups()
    body, readings = re.sub(r"[^\d.,]", " ", body), {}
    for mark, pattern in _DIGITS.items():
        digits = pattern.fullmatch(body)
        if digits and (digits[1] or digits[2]) and not (exponent and _OTHER_MARK[mark] in body):
            whole = re.sub(r"\D", "", digits[1])
            readings[mark] = Decimal(f"{sign}{whole or 0}.{digits[2] or 0}{exponent or ''}")
    return (readings, unit and unit.lower()) if not unit or unit.lower() in UNITS else ({}, None)


def is_number(cell: str) -> bool:
    return bool(_WHOLE.fullmatch(cell) or _PLAIN.fullmatch(cell) or _readings(cell)[0])


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell shows beyond doubt, as 0,41 and 1.234,5 do, and 5,668 does not."""
    marks: set[str] = set()
    for cell in cells:
        if "." in marks and _PLAIN.fullmatch(cell):
            continue
        if ("." in cell or "," in cell) and len(readings := _readings(cell)[0]) == 1:
            marks.update(readings)
    return marks


def read_number(cell: str, mark: str | None, *, whole: bool = False) -> tuple[Decimal, str | None]:
    """Returns the number and its unit. `mark` is the decimal mark, as far as it is known."""
    if _WHOLE.fullmatch(cell) or (mark == "." and _PLAIN.fullmatch(cell)):
        return Decimal(cell), None
    if duration := _DURATION.fullmatch(cell):
        hours, minutes, seconds = (Decimal(part.replace(",", ".")) for part in duration.groups())
        return 3600 * hours + 60 * minutes + seconds, "s"
    readings, unit = _readings(cell)
    values = set(readings.values())
    if not values:
        raise CellError("which is not a number. Leave the cell empty if it was not measured.")
    if len(values) > 1 and mark:
        values = {readings[mark]}
    if len(values) > 1 and whole:
        values = {value for value in values if value == value.to_integral_value()}
    if len(values) > 1:
        low, high = sorted(abs(value).normalize() for value in values)
        raise CellError(f"which could be {low:f} or {high:f}. Pass --decimal with the file's decimal mark, . or ,")
    return values.pop(), unit


def day_comes_first(cells: Iterable[str]) -> bool | None:
    """What the dates of a column show, if they agree."""
    shown = set()
    for match in filter(None, map(_DAY_AND_MONTH.search, cells)):
        if match.start() == 0 and max(int(match[1]), int(match[3])) > 12:
            shown.add(int(match[1]) > 12)
    return shown.pop() if len(shown) == 1 else None


def read_time(cell: str, day_first: bool | None, *, day_counts: bool) -> datetime:
    """A time with no zone is UTC. Only what a spreadsheet may have saved can have `day_counts`."""
    try:
        if day_counts and DAY_COUNT.fullmatch(cell):
            parsed = datetime(1899, 12, 30) + timedelta(seconds=round(float(cell.replace(",", ".")) * 86400))
        else:
            parsed = _parse_time(cell, day_first)
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (ValueError, ArithmeticError, OSError, parser.UnknownTimezoneWarning):
        raise CellError(
            "which is not a whole date in a known zone and order. Write it like 2025-03-31T14:00:00Z."
        ) from None


def _parse_time(cell: str, day_first: bool | None) -> datetime:
    if re.fullmatch(r"\d{1,7}([.,]\d*)?", cell):  # dateutil would find a date in six digits.
        raise ValueError
    if match := re.fullmatch(r"(\d{9,10}|\d{12,13}|\d{16}|\d{19})(?:[.,]\d*)?", cell):
        number, digits = float(cell.replace(",", ".")), len(match[1])
        if digits != 12 or not cell.startswith("20"):
            # Seconds since 1970; or with three more digits each, milliseconds, microseconds or nanoseconds.
            return datetime.fromtimestamp(number / 1000 ** (digits // 3 - 3), UTC)
    with contextlib.suppress(ValueError):  # What programs write, at a hundredth of dateutil's cost.
        return datetime.fromisoformat(cell)
    match = _DAY_AND_MONTH.match(cell)
    if match and day_first is None:
        first, second = int(match[1]), int(match[3])
        if first != second and max(first, second) <= 12 and match[2] != ".":
            raise CellError("which could have the day or the month first. Pass --dates dmy or --dates mdy.")
        day_first = first > 12 or match[2] == "."
    # dateutil follows POSIX, where GMT+2 is two hours behind; people mean ahead.
    cell = re.sub(r"(?:GMT|UTC)(?=[-+]\d)", "", cell)
    with warnings.catch_warnings(action="error", category=parser.UnknownTimezoneWarning):
        # It fills what a date lacks from a default, so two defaults show whether anything was lacking.
        defaults = datetime(2000, 1, 1), datetime(2004, 3, 3)
        one, other = (parser.parse(cell, default=each, dayfirst=bool(match and day_first)) for each in defaults)
    # It also swaps a day and a month that do not fit the order it was given.
    if one != other or (match and one.day != int(match[1 if day_first else 3])):
        raise ValueError
    return one
