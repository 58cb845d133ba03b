"""Adds up what the campaigns did."""

import collections

import pytest
from campaign.knobs import SCALE, SEED

LINES = []


@pytest.fixture
def tally(record_property):
    """Call it with a part's name, and counts such as kills=3. They travel in the report, so xdist keeps them."""
    return lambda part, **counts: record_property("tally", [part, counts])


@pytest.fixture
def reports(tmp_path):
    """The folder for the sanitizers' reports, which must stay empty. A process that is killed has no status to tell."""
    (folder := tmp_path / "reports").mkdir()
    yield folder
    if texts := [text for path in folder.iterdir() if "Sanitizer" in (text := path.read_text()) or "error:" in text]:
        pytest.fail(f"{len(texts)} processes have a report in {folder}. One is:\n{texts[0][:8000]}", pytrace=False)


def pytest_runtest_logreport(report):
    for name, entry in report.user_properties if report.when == "call" and report.passed else ():
        if name == "tally":
            LINES.append(entry)


def pytest_terminal_summary(terminalreporter):
    def line(part, counts):
        figures = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())
        terminalreporter.write_line(f"{part}: {figures}")

    if not LINES:
        return
    parts, totals = collections.defaultdict(collections.Counter), collections.Counter()
    for part, counts in LINES:
        parts[part].update(counts)
        totals.update(counts)
    terminalreporter.section(f"CAMPAIGN_SEED={SEED} CAMPAIGN_SCALE={SCALE:g}")
    for part, counts in sorted(parts.items()):
        line(part, counts)
    line("In all", totals)
