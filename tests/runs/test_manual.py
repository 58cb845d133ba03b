import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from runs.fake_bigquery import FakeBigQuery

PAGE = (Path(__file__).parents[2] / "docs" / "runs.md").read_text()


def test_the_first_example_ends_in_the_regression_that_it_shows(tmp_path):
    script, shown = re.search(r"(?s)```sh\n(.*?)```\s*```\n(.*?)\n```", PAGE).groups()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert (result.returncode, (tmp_path / "runs.html").exists()) == (3, True)
    assert re.sub(r"run-\w+", "", result.stdout.splitlines()[-1]) == re.sub(r"run-\w+", "", shown)


def test_the_python_example_prints_what_its_comments_say(capsys):
    [source] = re.findall(r"(?s)```python\n(.*?)```", PAGE)
    exec(source, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", source)


def test_each_commands_help_has_an_example_that_works(cli, tmp_path, monkeypatch):
    def commands(*group):
        return [(*group, name) for name in re.findall(r"(?m)^  (\w+)  ", cli(*group, "--help").out)]

    monkeypatch.chdir(tmp_path)
    Path("train.log").write_text("completed step: 0, seconds: 9\ncompleted step: 9, seconds: 5, TFLOP/s: 400\n")
    examples = {
        command[-1]: shlex.split(re.search(r"Example:\s+tensorway runs (.*)", cli(*command, "--help").out)[1])
        for command in commands("register") + commands()
        if command != ("register",)
    }
    with FakeBigQuery() as service:
        monkeypatch.setenv("TENSORWAY_BIGQUERY", "team.bench")
        monkeypatch.setenv("TENSORWAY_BIGQUERY_ENDPOINT", service.endpoint)
        for name, arguments in examples.items():
            assert cli(*arguments).code == 0, name
            assert name in ("report", "export") or cli(*arguments, "--json").json is not None
    assert (len(examples), service.ids()) == (17, ["job-1", "job-2"])
    assert [each["bf_16_tflops"] for each in cli("register", "hardware", "--json").json] == [989]
