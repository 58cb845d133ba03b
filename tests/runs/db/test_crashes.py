import json

import pytest
from runs.rows import IDS, KEYWORDS, run
from runs.servers import Postgres

from support import Program
from tensorway.runs import Ledger, LedgerError, Run, write_run

# The writers are forked, which spares sixteen start-ups. They begin on an empty database, so they race to create it.
WRITERS = """
    import random, signal
    from tensorway.runs import *
    import tensorway.runs.db.migrations
    reports, report = os.pipe()
    def write(name):
        ledger = Ledger()
        ledger.write([ModelInfo("m", "", "", 1, "ci"), HardwareInfo("h", "", "", 1, 1, "", "", "ci"),
                      SoftwareInfo("s", "", "", "", "ci")])
        for number in range(10**6 if name < 6 else 8):
            ledger.write([Run(f"{name}-{number}-{part}", "m", "s", "h", 8, True, "ci") for part in "ab"])
            os.write(report, f"{name}-{number}\\n".encode())
    writers = {}
    for name in range(16):
        if (pid := os.fork()) == 0:
            try:
                write(name)
                os._exit(0)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        writers[name] = pid
    os.close(report)
    chance, acknowledged = random.Random(1), []
    for line in os.fdopen(reports):
        acknowledged.append(line.strip())
        name, number = map(int, line.split("-"))
        if name < 6 and number == name:
            time.sleep(chance.random() * 0.02)
            os.kill(writers[name], signal.SIGKILL)
    print([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in writers.values()])
    print(" ".join(acknowledged))
"""


def test_sixteen_writers_some_of_them_killed_lose_no_acknowledged_run(url):
    with Program(WRITERS) as program:
        exits, acknowledged = json.loads(program.read()), program.read().split()
    assert exits == [-9] * 6 + [0] * 10
    stored = [each.run_id for each in Ledger().query(Run)]
    writes = {each[:-2] for each in stored}
    assert len(acknowledged) >= 100
    assert writes >= set(acknowledged)
    assert sorted(stored) == sorted(f"{write}-{part}" for write in writes for part in "ab")


@pytest.mark.services
def test_writes_wait_on_this_host_while_postgres_is_down(postgres, register, cli, monkeypatch, caplog, home):
    monkeypatch.setenv("TENSORWAY_RUNS", postgres.new_database())
    ledger = register()
    postgres.stop()
    try:
        # The default folder may be in a container that is about to go.
        unsure = cli("record", *IDS, "--chips", 8, "--run-id", "unsure")
        assert (unsure.code, "Kept unsure" in unsure.err, "TENSORWAY_RUNS_SPOOL" in unsure.err) == (1, True, True)
        with pytest.raises(LedgerError, match="Kept raised"):
            write_run(**KEYWORDS, run_id="raised")
        monkeypatch.setenv("TENSORWAY_RUNS_SPOOL", str(home / "lasting"))
        kept = write_run(**KEYWORDS, mfu=0.4, metrics={"loss": 2.5}, env_variables="HF_TOKEN=leak")
        assert caplog.records[-1].levelname == "WARNING"
        assert all(
            words in caplog.text for words in ("cannot be reached", f"Kept {kept} in {home}/lasting", "runs push")
        )
        recorded = cli("record", *IDS, "--chips", 8, "--tflops", 400, "--run-id", "from-the-shell")
        assert (recorded.code, "Kept from-the-shell" in recorded.err) == (0, True)
        ledger.write([run("typo", model_id="lama")])
        for command in ("list", "push", "check"):
            failed = cli(command)
            assert (failed.code, "cannot be reached" in failed.err) == (1, True)
        everything = "".join([caplog.text, failed.err, *(file.read_text() for file in home.rglob("*.json"))])
        assert Postgres.PASSWORD not in everything
        assert "leak" not in everything
    finally:
        postgres.start()

    pushed = cli("push")
    assert (pushed.code, pushed.out) == (1, "Stored 4 rows that waited for PostgreSQL.\n")
    assert "Did you mean 'llama'" in pushed.err
    cli("register", "model", "lama")
    assert [cli("push").code, cli("push").out] == [0, "Nothing was sent.\n"]
    assert [each.run_id for each in ledger.query(Run)] == ["unsure", "raised", kept, "from-the-shell", "typo"]
    assert ledger.get(kept).named_metrics == {"loss": 2.5}


@pytest.mark.services
def test_a_wrong_password_or_database_raises_since_waiting_would_not_help(postgres, home):
    for url in (postgres.url("postgres").replace(Postgres.PASSWORD, "wrong"), postgres.url("absent")):
        with pytest.raises(LedgerError, match=r"authentication failed|does not exist"):
            Ledger(url).write([run()])
    assert not home.exists()
