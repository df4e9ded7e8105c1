"""The page in real Chromium, used as a reader would."""

import json
import re
import signal
import time
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from threading import Thread

import pytest
from playwright.sync_api import expect
from ray import tune

from raytrain import report
from raytrain.errors import Failure
from raytrain.reporting.report_files import write_page, write_report
from raytrain.state.spec import Axis
from raytrain.state.trial import ConfigSegment
from raytrain.storage.folder import Folder
from raytrain.storage.trial_logs import TrialLogs
from tests.reporting.browsing import (
    CHROMIUM,
    chart_in,
    highlighted,
    opened,
    place_of,
    settle,
    table_of,
)
from tests.reporting.recorded import RATES, SPACE, by_rate, recorded, with_more_keys
from tests.support.running import rows, start, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")]
expect.set_options(timeout=60_000)
MARKUP = ['</script><script>alert("x")</script>', '<a href="https://example.com">a</a>', "<b>&lt;"]
# From its second trial on, it waits for a file, so that the test decides how far the sweep comes.
GATED = """
import pathlib, sys, time
lr, gate = float(sys.argv[1]), pathlib.Path("gate")
print("training with", lr)
for step in range(1, 5):
    print(f"step {step} loss {(lr - 0.3) ** 2 + 1 / step}", flush=True)
while lr != 0.9 and not gate.exists():
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("crowded"), recorded(SPACE, by_rate, 300, stop=True)
    (folder / "trials/t007").mkdir(parents=True)
    (folder / "trials/t007/log.txt").write_text("the log of t007\n")
    write_report(state, Folder(folder))
    return state, folder / "report.html"


def test_a_running_sweep_is_followed_from_its_first_score_to_its_verdict(tab, tmp_path):
    (tmp_path / "gated.py").write_text(GATED)
    out, words = tmp_path / "out", ["--space", "lr=uniform(0,1)", "--objective", "loss:min", "--no-ray"]
    words += ["--baseline", "lr=0.9", "--trials", "5", "--scheduler", "fifo", "--score=best", "--out", "out"]
    words += ["--pattern", r"step (?P<step>\d+) loss (\S+)", "--", "python", "gated.py", "{lr}"]
    process = start("tune", *words, cwd=tmp_path)
    try:
        wait_until((out / "report.html").exists)
        page, troubles = opened(tab, out / "report.html")
        page.evaluate("window.isSamePage = true")
        expect(page.locator("#status")).to_contain_text(re.compile(r"Running.*1 of 5 trials ended", re.S))
        expect(page.locator("#verdict h2")).to_contain_text("Best so far")
        page.click("#row-t000")
        page.click("#table th:has-text('lr')")
        expect(page.locator("#chosen .log")).to_contain_text("training with 0.9")

        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        expect(page.locator(".badge")).to_have_text("Interrupted")
        expect(page.locator("#resume code")).to_be_visible()
        assert page.inner_text("#resume code").startswith(f"cd {tmp_path} && python -m raytrain.tune --space")

        page.focus("#row-t000 button")
        page.evaluate("document.querySelector('#trials').scrollIntoView()")
        top = page.locator("#trials").bounding_box()["y"]
        (tmp_path / "gate").touch()
        process = start("tune", *words, cwd=tmp_path)
        expect(page.locator(".badge")).to_have_text("Finished")
    finally:
        process.kill()
    assert page.evaluate("window.isSamePage && document.activeElement.textContent") == "t000 baseline"
    assert abs(page.locator("#trials").bounding_box()["y"] - top) < 2
    expect(page.locator("#chosen h2")).to_have_text("t000 baseline: completed")

    stored, shown = rows(out, "trials"), table_of(page)
    assert sorted(shown, key=lambda row: float(row["lr"])) == shown
    shown.sort(key=lambda row: row["trial"])
    columns = {
        "loss": "objective",
        "lr": "lr",
        "best step": "best_step",
        "step": "step",
        "seconds": "seconds",
    }
    for ours, theirs in zip(shown, stored, strict=True):
        assert ours["status"] == theirs["status"]
        assert [float(ours[c]) for c in columns] == pytest.approx([theirs[c] for c in columns.values()], 5e-3)
    summary = json.loads((out / "best/summary.json").read_text())
    expected = [summary["objective"], summary["baseline_objective"], summary["params"]["lr"], 0.9]
    assert list(map(float, page.locator("#verdict tbody td").all_text_contents())) == pytest.approx(
        expected, 1e-3
    )
    drawn = {
        (trial, x): y
        for trace in chart_in(page, "curves").evaluate("(chart) => chart.data.filter((t) => t.customdata)")
        for trial, x, y in zip(trace["customdata"], trace["x"], trace["y"], strict=True)
        if x
    }
    assert drawn == pytest.approx({(r["trial_id"], r["step"]): r["objective"] for r in rows(out, "history")})
    assert troubles == []


def test_a_served_page_is_loaded_only_when_it_has_changed_and_keeps_a_hidden_trace(tab, tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *details):
            asked.append(self.command)

    asked, state = [], recorded(RATES, by_rate, 12, stop=True)
    state.status = "running"
    write_page(
        replace(state, trials=[t for t in state.trials if t.status != "stopped"]),
        Folder(tmp_path),
        TrialLogs(Folder(tmp_path)),
        2,
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        page, _ = tab
        page.goto(f"http://127.0.0.1:{server.server_port}/report.html")
        chart = chart_in(page, "curves")
        chart.locator(".traces:has-text('completed') .legendtoggle").click()
        wait_until(lambda: page.evaluate("true") and asked[-2:] == ["HEAD", "HEAD"])
        write_page(state, Folder(tmp_path), TrialLogs(Folder(tmp_path)), 2)
        expect(chart.locator(".legend")).to_contain_text("stopped")
        assert chart.evaluate("(c) => c._fullData.filter((t) => t.visible !== true).map((t) => t.name)") == [
            "completed"
        ]
        assert asked.count("GET") <= 3
        server.shutdown()


def test_a_page_without_news_says_so_and_gives_the_command(tab, tmp_path):
    state = recorded(RATES, by_rate, 3)
    state.status, state.spec.resume_command = "running", "python -m raytrain.tune space.py --out here"
    write_report(state, Folder(tmp_path))
    page, _ = opened(tab, tmp_path / "report.html")
    assert page.inner_text(".badge") == "Running" and page.is_hidden("#silence")
    page.evaluate("const now = Date.now; Date.now = () => now() + 5 * 60_000")
    expect(page.locator(".badge")).to_have_text("No news")
    assert page.is_visible("#silence") and page.inner_text("#resume code") == state.spec.resume_command


def test_a_trial_is_chosen_in_a_chart_or_the_table_and_marked_everywhere(tab, crowded):
    state, file = crowded
    page, troubles = opened(tab, file)
    curves = chart_in(page, "curves")
    lines = curves.evaluate("(chart) => chart.data.filter((t) => !t.visible).flatMap((t) => t.customdata)")
    assert 10 < len(set(lines)) < 40
    page.mouse.click(*place_of(curves, "t000"))
    expect(page.locator("#chosen h2")).to_have_text("t000 baseline: completed")
    assert page.locator("tr[aria-current=true]").get_attribute("id") == "row-t000"

    hidden = next(t for t in state.trials if t.id not in lines and t.status == "stopped")
    page.fill("#table input", "not finite weights=-")
    assert {row["status"] for row in table_of(page)} == {"diverged"}
    page.fill("#table input", hidden.id)
    page.click(f"#row-{hidden.id}")
    for section in ("curves", "keys", "decay", "parallel"):
        assert set(highlighted(chart_in(page, section))) == {hidden.id}
    assert f"{hidden.segments[0].params['optim.lr']:.4g}" in page.inner_text("#chosen dl")
    assert page.locator("#chosen .js-plotly-plot").count() == 1

    page.click("#failures button")
    assert page.inner_text("#chosen .failure") == "the loss is not finite"
    page.click("#chosen >> text=Close")
    assert page.is_hidden("#chosen") and not highlighted(chart_in(page, "curves"))
    page.goto(f"{file.as_uri()}#t007")
    expect(page.locator("#chosen .log")).to_have_text("the log of t007")
    assert troubles == []


def test_the_keyboard_reaches_every_trial(tab, crowded):
    state, file = crowded
    page, troubles = opened(tab, file)
    page.focus("#table thead button >> nth=-1")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    for trial in state.ranking()[:17]:
        assert page.inner_text("#chosen h2").startswith(trial.id)
        page.keyboard.press("ArrowDown")
    focused = page.locator(":focus").bounding_box()
    assert 0 < focused["y"] < page.locator("#chosen").bounding_box()["y"] - focused["height"]
    page.keyboard.press("Escape")
    assert page.is_hidden("#chosen") and page.inner_text(":focus") == state.ranking()[17].id
    page.click("#table tbody td >> nth=0")
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#chosen h2").startswith(state.ranking()[16].id)
    assert troubles == []


def test_labels_stay_apart_after_a_double_click(tab, tmp_path):
    state = recorded(
        RATES, lambda v: 1e9 if v["optim.lr"] > 0.05 else 0, 12, curve=lambda x: 30 * (1 - x) ** 4
    )
    write_report(state, Folder(tmp_path))
    page, _ = opened(tab, tmp_path / "report.html")
    chart, ranges = chart_in(page, "curves"), []
    for minute in range(2):
        # Plotly tells a double click by the clock, and a busy machine would click too slowly.
        page.clock.set_fixed_time(time.time() + 60 * minute)
        tops = sorted(label.bounding_box()["y"] for label in chart.locator(".ytick text").all())
        assert len(tops) > 1 and min(b - a for a, b in pairwise(tops)) > 14
        ranges.append(chart.evaluate("(chart) => chart.layout.yaxis.range[1]"))
        chart.locator(".nsewdrag").dblclick(position={"x": 12, "y": 200}, force=True, delay=20)
        has_moved = "([chart, top]) => chart.layout.yaxis.range[1] !== top"
        page.wait_for_function(has_moved, arg=[chart.element_handle(), ranges[-1]])
        settle(page)
    assert ranges[1] > 9 > ranges[0]


def test_fifty_keys_fit_a_dark_phone_and_a_swipe_scrolls(phone, tmp_path):
    write_report(with_more_keys(recorded(SPACE, by_rate, 120, stop=True), 48), Folder(tmp_path))
    page, troubles = opened(phone, tmp_path / "report.html")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("#verdict table").first.bounding_box()["y"] < 600
    assert page.locator(".js-plotly-plot").count() < 4 < 100 < page.locator(".chart").count()

    chart = chart_in(page, "parallel")
    boxes = [label.bounding_box() for label in chart.locator(".annotation-text").all()]
    for n, a in enumerate(boxes):
        for b in boxes[:n]:
            assert any(
                a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at]
                for at, size in (("x", "width"), ("y", "height"))
            )

    chart = chart_in(page, "curves")
    assert chart.evaluate("(chart) => chart._fullLayout.font.color") == "#e3e7ee"
    page.touchscreen.tap(*place_of(chart, "t000"))
    expect(page.locator("#chosen h2")).to_contain_text("t000")
    settle(page)
    before, touch = (
        (page.evaluate("scrollY"), chart.evaluate("(c) => c.layout.yaxis.range")),
        page.context.new_cdp_session(page),
    )
    for kind, y in [
        ("touchStart", 300),
        *(("touchMove", y) for y in range(280, 140, -20)),
        ("touchEnd", None),
    ]:
        touch.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}] if y else []}
        )
    page.wait_for_function(f"scrollY > {before[0] + 50}")
    assert chart.evaluate("(c) => c.layout.yaxis.range") == before[1]

    page.locator("#table .scrolling").evaluate("(box) => box.scrollTo(2000, 0)")
    assert 0 < page.locator("#table tbody th").first.bounding_box()["x"] < 40
    assert troubles == []


def test_users_words_stay_text_and_the_table_sorts(tab, tmp_path):
    state, key = recorded(RATES, by_rate, 12), "model.<i>name</i>"
    state.spec.space[key] = Axis(", ".join(MARKUP), f"tune.choice({MARKUP!r})", options=MARKUP)
    for index, trial in enumerate(state.trials):
        trial.segments = [ConfigSegment(trial.segments[0].params | {key: MARKUP[index % 3]}, {})]
        trial.failure = trial.failure and Failure(MARKUP[0], MARKUP[1])
        Folder(tmp_path).write(f"trials/{trial.id}/log.txt", "\n".join(MARKUP).encode())
    write_report(state, Folder(tmp_path))
    page, troubles = opened(tab, tmp_path / "report.html")
    page.mouse.move(*place_of(chart_in(page, "keys"), "t000"))
    expect(page.locator("#keys .hovertext")).to_contain_text(key)
    for section in ("keys", "parallel"):
        chart_in(page, section)
        labels = page.locator(f"#{section} svg text").all_text_contents()
        assert key in labels and MARKUP[2] in labels
    page.click("#failures button")
    for part in ("#table", "#failures", "#chosen .failure", "#chosen .log"):
        assert MARKUP[0] in page.inner_text(part)
    assert page.locator("section a[href], main svg a, main b, main i").count() == 0

    rates = sorted(trial.segments[0].params["optim.lr"] for trial in state.trials)
    for expected in (rates, rates[::-1]):
        page.click("#table th:has-text('optim.lr')")
        assert [float(row["optim.lr"]) for row in table_of(page)] == pytest.approx(expected, rel=1e-3)
    assert troubles == []


def test_every_chart_is_drawn(tab, tmp_path):
    write_report(recorded(SPACE, by_rate, 14, stop=True), Folder(tmp_path))
    page, troubles = opened(tab, tmp_path / "report.html")
    for section in ("curves", "keys", "decay", "parallel", "time"):
        chart_in(page, section)
    marks = page.evaluate("[...document.querySelectorAll('.chart')].map((c) => !!c.querySelector('.point'))")
    assert len(marks) >= 10 and all(marks) and troubles == []


def test_a_comparison_draws_a_line_for_each_sweep(tab, tmp_path):
    for name, space in (("<b>wide", RATES), ("narrow", {"optim.lr": tune.loguniform(1e-4, 1e-3)})):
        Folder(tmp_path / name).write("sweep.json", recorded(space, by_rate, 8).to_json())
    assert not report.main(
        [str(tmp_path / "<b>wide"), str(tmp_path / "narrow"), f"--out={tmp_path}/both.html"]
    )
    page, troubles = opened(tab, tmp_path / "both.html")
    assert chart_in(page, "progress").locator(".legendtext").all_text_contents() == ["<b>wide", "narrow"]
    assert page.inner_text("#verdict h2").startswith("<b>wide found the best mse") and troubles == []
