import random
import re

import pytest
from runs.rows import nightly, run
from runs.servers import Browser

from support import eventually
from tensorway.runs import ModelInfo

HOSTILE = '</script><img src=x onerror="window.hit=1"><!-- $title'


@pytest.fixture
def page(register, cli, tmp_path):
    chance = random.Random(0)
    stepped = [chance.gauss(0.4 if day < 20 else 0.36, 0.001) for day in range(40)]
    register().write(
        [
            ModelInfo(HOSTILE, "", "", 1, "ci"),
            *nightly(stepped, metrics_step_time=2.0),
            *nightly([0.5, 0.5, 0.5, 0.45], name=HOSTILE, model_id=HOSTILE, named_metrics={HOSTILE: 1, "__proto__": 2}),
            run("dead", hardware_num_chips=16, result_success=False),
        ]
    )
    assert cli("report", "-o", tmp_path / "runs.html", "--title", HOSTILE).code == 0
    return tmp_path / "runs.html"


def test_the_report_is_one_file_in_which_users_text_is_not_markup(page):
    markup = re.sub(r"(?s)<script>.*</script>", "", page.read_text())
    assert re.findall(r'(?:src|href)="([^"]*)', markup) == ["data:,"]
    assert "<img" not in page.read_text()


@pytest.mark.services
def test_the_report_draws_sorts_and_filters_in_chromium(page, tmp_path):
    with Browser(tmp_path / "profile") as browser:
        browser.open(page)
        assert browser.texts("h1") == [HOSTILE]
        assert browser.texts("article h3") == [f"{HOSTILE} on a3", "llama on a3"]
        standings = browser.texts("#overview .badge")
        assert [re.sub(r"[\d.]+%", "N", each) for each in standings] == [
            "Newest run \u2212N",
            "\u2212N since 21 Jan 2025",
            "No figures",
        ]
        _, levels, _, first, commits = browser.texts(".change td")
        assert [float(each) for each in re.findall(r"[\d.]+", levels)] == pytest.approx([40, 36], abs=0.1)
        assert (first, commits) == ("night-20", "0000013..0000014")

        def red_pixels():
            return browser.js(
                """{
                    const canvas = document.querySelectorAll("canvas")[1];
                    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
                    data.filter((red, i) => i % 4 === 0 && red > 150 && data[i + 2] < 100).length;
                }"""
            )

        assert red_pixels() > 500
        browser.js("document.querySelectorAll('article')[1].querySelectorAll('.tabs button')[1].click()")
        assert (browser.texts(".change"), eventually(lambda: red_pixels() == 0)) == ([], True)

        def mfu_column():
            return [float(each[:-1]) for each in browser.texts("#runs td") if each.endswith("%")]

        sort = "[...document.querySelectorAll('#runs th button')].find(each => each.textContent === 'MFU').click()"
        browser.js(f"{sort}; document.getElementById('more').click()")
        rising = mfu_column()
        browser.js(sort)
        assert (len(rising), rising, mfu_column()) == (44, sorted(rising), rising[::-1])

        browser.js("{ const box = document.getElementById('filter'); box.value = 'LLAMA night-3';"
                   "box.dispatchEvent(new Event('input')) }")  # fmt: skip
        assert (len(mfu_column()), browser.texts("article h3")) == (11, ["llama on a3"])

        assert browser.js("[window.hit, document.images.length]") == [None, 0]
        assert browser.seen("Runtime.exceptionThrown", "Log.entryAdded") == []
        requested = {each["request"]["url"] for each in browser.seen("Network.requestWillBeSent")}
        assert requested - {"data:,"} == {page.as_uri()}
