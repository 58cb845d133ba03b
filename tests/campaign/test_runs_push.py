"""Kills a push at each of its steps. No acknowledged run may be lost, and none may reach BigQuery twice."""

import collections
import json
import random

import pytest
from campaign.knobs import SCALE, SEED
from runs.fake_bigquery import FakeBigQuery
from runs.rows import run
from runs.servers import Postgres

from support import Program
from tensorway.runs import HardwareInfo, Ledger, ModelInfo, Run, SoftwareInfo
from tensorway.runs.db import spool
from tensorway.runs.ingest.clean import clean
from tensorway.runs.ledger import queries_of

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800 * max(SCALE, 1))]

# Each step, the call that makes it, and how often a push of `Trial`'s rows makes that call at the least.
STEPS = {
    "read a waiting write": ("tensorway.runs.db.spool.read", 2),
    "store it": ("tensorway.runs.db.queries.Queries.add", 2),
    "queue it, not yet committed": ("tensorway.runs.db.outbox.queue", 2),
    "remove its file": ("pathlib.Path.unlink", 2),
    "take the lock": ("tensorway.runs.db.database._poll", 1),
    "create the dataset": ("google.cloud.bigquery.Client.create_dataset", 1),
    "create a table": ("google.cloud.bigquery.Client.create_table", 4),
    "ask which rows are there": ("tensorway.runs.bigquery.client.Dataset.lookup", 6),
    "send rows": ("tensorway.runs.bigquery.client.Dataset.insert", 6),
    "commit": ("tensorway.runs.db.database.Connection.commit", 8),
}

# Each push is forked, which spares it a second of imports.
PUSHER = """
    import itertools, json, pkgutil, signal
    import tensorway.runs.bigquery.push
    from tensorway.runs import BigQuery, Ledger
    tensorway.runs.bigquery.push.BATCH_ROWS = 3

    def die_at(name, moment, nth):
        owner, attribute = name.rsplit(".", 1)
        owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
        original = getattr(owner, attribute)
        def call(*arguments, **options):
            if next(calls) != nth:
                return original(*arguments, **options)
            if moment == "after":
                original(*arguments, **options)
            os.kill(os.getpid(), signal.SIGKILL)
        setattr(owner, attribute, call)

    for line in sys.stdin:
        url, place, endpoint, fault = json.loads(line)
        ledger = Ledger(url, place=place, bigquery=BigQuery(endpoint=endpoint))
        if (pid := os.fork()) == 0:
            try:
                if fault:
                    die_at(*fault)
                os._exit(len(ledger.push(timeout=20).problems))
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(99)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


class Trial:
    """A place of its own, with five runs in the outbox and two more that wait as they do after an outage."""

    def __init__(self, url, service, pusher, number):
        self.url, self.service, self.pusher, self.place = url, service, pusher, f"team.trial{number}"
        self.ledger = Ledger(url, place=self.place)
        self.ids = [f"{number}-{each}" for each in range(7)]
        self.ledger.write(
            [
                ModelInfo("llama", "", "", 8, "ci"),
                HardwareInfo("a3", "", "", 1, 1, "", "", "ci"),
                SoftwareInfo("jax", "", "", "", "ci"),
                *map(run, self.ids[:5]),
            ]
        )
        self.queries = queries_of(self.ledger)
        for each in self.ids[5:]:
            spool.keep(self.queries.database.name, self.queries.place, [clean(run(each))])

    def push(self, fault=None):
        self.pusher.tell(json.dumps([self.url, self.place, self.service.endpoint, fault]))
        return int(self.pusher.read())

    def check(self):
        """Returns how many rows have yet to reach BigQuery, or to be known there."""
        with self.queries.database.reading() as connection:
            queued = {key for (key,) in connection.execute("SELECT row_id FROM bigquery_outbox")}
        kept = {row.run_id for path in spool.waiting(self.queries.database.name) for row in spool.read(path)[1]}
        stored = {each.run_id for each in self.ledger.query(Run)}
        keys = {"run_summary": "run_id"} | {f"{noun}_info": f"{noun}_id" for noun in ("model", "hardware", "software")}
        sent = collections.Counter(
            row[key] for table, key in keys.items() for row in self.service.rows.get(f"{self.place}.{table}", ())
        )
        assert stored | kept == set(self.ids), "a run is lost"
        assert stored | {"llama", "a3", "jax"} == queued | set(sent), "a row left the outbox unsent"
        assert set(sent.values()) <= {1}, "a row was sent twice"
        return len(queued | kept)


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "runs.sqlite")
    else:
        with Postgres() as server:
            yield server.new_database()


@pytest.fixture
def service():
    with FakeBigQuery() as service:
        yield service


def test_a_killed_push_loses_no_run_and_sends_none_twice(url, service, home, tally):
    chance, kills = random.Random(SEED), 0
    moments = [(call, moment, most) for call, most in STEPS.values() for moment in ("before", "after")]
    with Program(PUSHER) as pusher:
        for number in range(max(len(moments), round(SCALE * len(moments)))):
            trial = Trial(url, service, pusher, number)
            # The second kill falls in the push that clears up after the first, if that gets so far.
            for certain, (call, moment, most) in [
                (True, moments[number % len(moments)]),
                (False, chance.choice(moments)),
            ]:
                fault = call, moment, chance.randint(1, most if certain else min(most, 2))
                service.faults = chance.choice([[], [], ["lost reply"], [(503, "backendError")]])
                code = trial.push(fault)
                assert code in ([-9] if certain else [-9, 0]), fault
                kills += code == -9
                trial.check()
            assert (trial.push(), trial.check()) == (0, 0)
    tally("runs", kills=kills)


def test_the_checker_sees_a_push_that_does_not_ask_first(service, home, tmp_path, tally):
    careless = (
        "\n    import tensorway.runs.bigquery.client\n    tensorway.runs.bigquery.client.Dataset.lookup = lambda *_: {}"
    )
    with Program(careless + PUSHER) as pusher:
        trial = Trial(str(tmp_path / "runs.sqlite"), service, pusher, 0)
        assert [trial.push([STEPS["send rows"][0], "after", 4]), trial.push()] == [-9, 0]
        with pytest.raises(AssertionError, match="sent twice"):
            trial.check()
    tally("checker", planted_bugs_found=1)
