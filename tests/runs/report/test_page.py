import random
import re

import pytest
from runs.rows import SLOWDOWNS, nightly, noisy, run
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


def test_an_empty_ledger_replaces_an_older_page(cli, tmp_path):
    (tmp_path / "runs.html").write_text("an older page")
    assert cli("report", "-o", tmp_path / "runs.html").code == 0
    assert "an older page" not in (tmp_path / "runs.html").read_text()


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    yield chromium
    assert chromium.seen("Runtime.exceptionThrown", "Log.entryAdded") == []
    chromium.call("Page.close", chromium.session)


@pytest.fixture
def show(browser, register, cli, tmp_path):
    """Opens the report of these rows."""

    def show(*rows, width=1280):
        register().write(rows)
        assert cli("report", "-o", tmp_path / "runs.html").code == 0
        browser.open(tmp_path / "runs.html")
        browser.resize(width, 800)

    return show


@pytest.mark.services
def test_the_report_draws_and_sorts_with_no_network(page, browser):
    browser.open(page)
    assert browser.texts("h1") == [HOSTILE]
    assert browser.texts("article h3") == [f"{HOSTILE} on a3", "llama on a3"]
    _, first, commits, levels, _ = browser.texts(".change td")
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
    browser.click("article:nth-child(2) .tabs button:nth-child(2)")
    assert (browser.texts(".change"), eventually(lambda: red_pixels() == 0)) == ([], True)

    def mfu_column():
        return [float(each[:-1]) for each in browser.texts("#runs td") if each.endswith("%")]

    browser.click("#more")
    browser.click("#runs th button[title=MFU]")
    rising = mfu_column()
    browser.press("Enter")
    assert (len(rising), rising, mfu_column()) == (44, sorted(rising), rising[::-1])

    browser.click("#overview button.run")
    assert browser.js("[window.hit, document.images.length]") == [None, 0]
    requested = {each["request"]["url"] for each in browser.seen("Network.requestWillBeSent")}
    assert requested - {"data:,"} == {page.as_uri()}


@pytest.mark.services
def test_the_report_and_check_agree(show, browser, cli):
    series = {name: nightly(noisy(levels), name=name) for name, (levels, _) in SLOWDOWNS.items()}
    series["failures"] = nightly([0.4] * 30, name="failures")
    for each in series["failures"][15:]:
        each.result_success = False
    series["another metric"] = nightly([0.4] * 30, name="another metric")
    for day, each in enumerate(series["another metric"]):
        each.named_metrics = {"p99_ms": 10 if day < 20 else 12}
    series["level"] = nightly(noisy([0.4] * 30), name="level")
    for name, runs in series.items():
        for each in runs:
            each.benchmark_type = name
    show(*(each for runs in series.values() for each in runs))

    rows = browser.js("[...document.querySelectorAll('#overview tbody tr')].map(row => row.innerText)")
    shown = {name: next(row for row in rows if f"\xb7 {name}" in row) for name in series}
    codes = {name: cli("check", runs[-1].run_id).code for name, runs in series.items()}
    assert codes == dict.fromkeys(series, 3) | {"failures": 1, "level": 0}
    assert {name: 3 if "% worse" in row else 1 if "failed" in row else 0 for name, row in shown.items()} == codes
    assert "The last 15 runs failed" in shown["failures"]
    assert browser.texts("#headline") == ["6 series got worse, and 1 series ended in a failed run. "]


@pytest.mark.services
@pytest.mark.parametrize("width", [1280, 390])
def test_the_first_screen_gives_each_slowdown_one_way_with_its_run_and_commit(show, browser, width):
    seconds = [2.0] * 18 + [2.16] * 8
    both, timed = (
        nightly(seconds, name=name, field="metrics_step_time", workload_gbs=len(name)) for name in ("a", "bb")
    )
    for day, (one, other) in enumerate(zip(both, timed, strict=True), 1):
        one.metrics_mfu, one.git_commit, other.git_commit = (
            0.8 / one.metrics_step_time,
            *[f"nightly-202607{day:02}"] * 2,
        )
    show(*both, *timed, width=width)
    assert browser.texts(".finding") == [
        f"8.0% worse Step timeFirst slow run {name}-18, commit nightly-20260719, 19 Jan 2025" for name in ("a", "bb")
    ]
    last = browser.box("#overview tbody tr:last-child .finding")
    assert (last["bottom"] < 800, last["right"] <= width) == (True, True)
    assert eventually(lambda: browser.js("document.documentElement.scrollWidth") <= width)
    assert width == 390 or "nightly-20260726" in browser.texts("#runs td")


@pytest.mark.services
def test_a_run_opens_by_click_or_by_enter(show, browser):
    fields = {"workload_precision": "fp8", "result_error": "a slow link", "excluded": "a bad host", "workload_mbs": 7}
    show(run("old", workload_precision="bf16", metrics_mfu=0.4), run("new", metrics_mfu=0.41234567891, **fields))
    assert [each.rpartition(" ")[2] for each in browser.texts("#runs .series")] == ["fp8", "bf16"]
    browser.click("#runs tbody td")
    shown = dict(zip(browser.texts("dialog dt"), browser.texts("dialog dd"), strict=True))
    wanted = {"mfu": "0.41234567891", "Error": "a slow link", "Excluded": "a bad host", "workload_mbs": "7"}
    assert shown.items() >= wanted.items()
    browser.press("Escape")
    browser.js("document.querySelector('#runs tr:last-child button.run').focus()")
    browser.press("Enter")
    assert browser.texts("dialog h2") == ["old"]


@pytest.mark.services
def test_the_filter_finds_what_was_typed_and_stands_by_its_table(show, browser):
    show(
        *(ModelInfo(name, "", "", 8, "ci") for name in ("llama3-8b", "llama3-8b-instruct")),
        run("a", model_id="llama3-8b", hardware_num_chips=16, workload_gbs=1024),
        run("b", model_id="llama3-8b-instruct", git_commit="16ab16cd" * 5, workload_gbs=16),
        run("c-16", hardware_num_chips=160, result_success=False),
    )
    wanted = {"16 chips": "a", "llama3-8b": "a", "LLAMA3-8b-ins": "b", "llama3": "a b", "16ab": "b", "4 chips": ""}
    wanted |= {"batch 1,024": "a", "batch 16 a3": "b", "failed": "c-16"}
    for typed, ids in wanted.items():
        browser.type("#filter", typed)
        assert sorted(browser.texts("#runs button.run")) == ids.split(), typed
    assert 0 < browser.box("#runs")["top"] - browser.box("#filter")["bottom"] < 30


@pytest.mark.services
def test_each_point_can_be_read_on_a_phone_and_by_keyboard(show, browser):
    show(*nightly([0.4 + day / 1000 for day in range(12)], name="a-long-name-" * 4), width=390)
    eventually(lambda: browser.box(".u-over")["right"] <= 390)

    def tip():
        box = browser.box(".tip")
        assert 0 <= box["left"] < box["right"] <= 390
        return browser.texts(".tip b")

    values = [[f"{40 + day / 10:.2f}%"] for day in range(12)]
    browser.js("document.querySelector('.tabs button').focus()")
    for key, value in [("Tab", values[-1]), *(("ArrowLeft", each) for each in values[-2::-1])]:
        browser.press(key)
        assert tip() == value
    browser.press("Enter")
    assert browser.texts("dialog h2")[0].endswith("-0")
    browser.press("Escape")
    for day, value in enumerate(values):
        browser.click(".u-over", across=(day + 0.5) / 12)
        assert tip() == value


@pytest.mark.services
def test_the_table_has_the_figures_of_every_series(show, browser):
    usual = run(metrics_mfu=0.4, metrics_step_time=2, metrics_tokens_per_second=900)
    show(usual, *(run(hardware_num_chips=at + 1, named_metrics={f"latency{at}_ms": 12.5 + at}) for at in range(3)))
    assert all(figure in " ".join(browser.texts("#runs td")) for figure in ("40.00%", "12.50", "13.50", "14.50"))


@pytest.mark.services
def test_the_page_of_an_empty_ledger_says_so(show, browser):
    show()
    assert (browser.texts("#headline"), browser.texts("table")) == (["There are no runs yet."], [])


@pytest.mark.services
def test_a_failure_that_was_made_good_leaves_the_headline_calm(show, browser):
    show(run(result_success=False), *(run(workload_gbs=8, metrics_mfu=0.4) for _ in range(4)))
    assert browser.texts("#headline") == ["No series has regressed."]
    assert browser.texts("#overview .badge") == ["No regression", "Not judged"]
