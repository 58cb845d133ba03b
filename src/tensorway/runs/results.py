"""What a write and a push report."""

import logging
import sys
from dataclasses import dataclass, field

from tensorway.runs.text import count, plain

logger = logging.getLogger("tensorway.runs")

SHOWN_NOTES = 20


@dataclass(kw_only=True)
class PushReport:
    recovered: int = 0
    """Rows that waited on this host while PostgreSQL was down, and are now in it."""
    sent: int = 0
    already_there: int = 0
    waiting: int = 0
    """Rows still in the outbox, the refused ones among them unless they are excluded."""
    destinations: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """A sentence for each refused row, and for each fault that stopped the push."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """Where a write's rows are now. `str()` of it is a sentence."""

    ids: list[str]
    added: int
    """How many rows were new or changed. The others were there already."""
    where: str
    """The ledger, without its password; or the file that holds the rows while PostgreSQL is down."""
    outage: str | None = None
    """Why PostgreSQL was not reached."""
    push: PushReport | None = None
    """None unless BigQuery is configured."""
    notes: list[str] = field(default_factory=list)
    """How what was stored differs from what was given, such as the names of the secrets that were redacted."""

    def __str__(self) -> str:
        more = len(self.notes) - SHOWN_NOTES
        rest = [f"There are {more:,} more notes."] if more > 0 else []
        return " ".join([*self.notes[:SHOWN_NOTES], *rest, self._outcome()])

    def _outcome(self) -> str:
        what = plain(self.ids[0]) if len(self.ids) == 1 else count(len(self.ids), "row")
        if self.outage:
            return f"{self.outage} Kept {what} in {self.where}; once the server is back, run: tensorway runs push"
        if self.added or not self.ids:
            told = f"Stored {what} in {self.where}."
            if self.added < len(self.ids):
                told = f"Stored {self.added:,} of {what} in {self.where}, which had the rest already."
        else:
            told = f"Nothing new: {what} {'was' if len(self.ids) == 1 else 'were'} already in {self.where}."
        if self.push is None:
            return told
        sentences = [told, *self.push.notes, *self.push.problems[:3]]
        if self.push.sent:
            sentences.insert(
                1, f"Sent {count(self.push.sent, 'row')} to BigQuery, {', '.join(self.push.destinations)}."
            )
        if self.push.waiting:
            sentences.append(f"The outbox still holds {count(self.push.waiting, 'row')}; run: tensorway runs push")
        return " ".join(sentences)

    def announce(self) -> None:
        """Logs the sentence; in a program that has set up no logging, prints it on stderr."""
        if logger.hasHandlers():
            is_amiss = self.outage or self.notes or (self.push and (self.push.waiting or self.push.problems))
            logger.log(logging.WARNING if is_amiss else logging.INFO, "%s", self)
        else:
            print(self, file=sys.stderr)
