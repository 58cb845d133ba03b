"""Users' text and counts, as they go into messages."""

import re

from tensorway.runs.schema import Run

# Where a spreadsheet would see a formula start. One whose list separator is not the comma ignores our quotes, and
# starts a cell after each semicolon, tab and line break. Apostrophes count, so that taking one off restores the text.
_FORMULA = r"""(?:\A(?='*[\t\r\n])|(?<![^;\t\r\n])(?=(?:['"]|[^\S\t\r\n])*+[=+@-]))"""


def escape_formulas(text: str) -> str:
    return re.sub(_FORMULA, "'", text)


def unescape_formulas(text: str) -> str:
    return re.sub(f"{_FORMULA}'", "", text) if "'" in text else text


def short_commit(commit: str | None) -> str:
    """Only a hash is known by its start. A tag, such as nightly-20260719, stays whole."""
    is_hash = re.fullmatch(r"(?=.*[a-f])[\da-f]{12,}|\d{40}", commit or "", re.IGNORECASE)
    return (commit or "")[: 8 if is_hash else None]


def plain(text: object) -> str:
    """Spells out whatever a terminal would obey rather than show."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in str(text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def state(run: Run) -> str:
    """Empty for a run that counts."""
    return "failed" if not run.result_success else "" if run.excluded is None else "excluded"


def series_name(run: Run) -> str:
    return f"{run.model_id} on {run.hardware_id}"


def series_details(run: Run) -> list[str]:
    details = [
        run.software_id,
        count(run.hardware_num_chips, "chip"),
        run.workload_precision,
        run.workload_gbs and f"batch {run.workload_gbs:,}",
        run.workload_sequence_length and f"sequence {run.workload_sequence_length:,}",
        run.benchmark_type,
    ]
    return [each for each in details if each]


def describe_series(run: Run) -> str:
    return plain(f"{series_name(run)} ({', '.join(series_details(run))})")
