"""Users' text and counts, as they go into messages."""

from tensorway.runs.schema import Run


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
    ]
    return [each for each in details if each]


def describe_series(run: Run) -> str:
    return plain(f"{series_name(run)} ({', '.join(series_details(run))})")
