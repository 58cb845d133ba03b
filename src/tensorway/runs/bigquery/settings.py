"""Whether rows go to BigQuery, and where. This imports nothing of Google's."""

from configparser import ConfigParser
from dataclasses import dataclass, field
from typing import Any

from tensorway import settings
from tensorway.errors import UsageError
from tensorway.runs.schema import REAL, TEST, Place


@dataclass(frozen=True, kw_only=True)
class BigQuery:
    """How to reach BigQuery.

    `redirect` is a PROJECT.DATASET that takes the place of the rows' own. Without it, a row goes only to a place that
    its writer named. `credentials` default to Google's Application Default Credentials, or to none for an
    `endpoint` that starts with http://, as an emulator's does.
    """

    redirect: str | None = None
    endpoint: str | None = None
    credentials: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.destination(REAL)
        if self.endpoint and not self.endpoint.startswith(("http://", "https://")):
            raise UsageError(f"BigQuery's endpoint is {self.endpoint!r}. Write it like http://127.0.0.1:9050.")

    def destination(self, place: Place) -> Place:
        """Places that are apart in the ledger stay apart under a redirect."""
        if self.redirect is None:
            return place
        target = Place.parse(self.redirect, name="TENSORWAY_BIGQUERY, unless it is 'on' or 'off',")
        if place in (REAL, target):
            return target
        return Place(target.project, f"{target.dataset}_{'test' if place == TEST else place.dataset}")


def from_environment() -> BigQuery | None:
    value = (settings.variable("BIGQUERY") or "off").strip()
    is_on = ConfigParser.BOOLEAN_STATES.get(value.lower())
    if is_on is False:
        return None
    return BigQuery(redirect=None if is_on else value, endpoint=settings.variable("BIGQUERY_ENDPOINT"))
