import os
import re
import subprocess
import sys
from pathlib import Path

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
