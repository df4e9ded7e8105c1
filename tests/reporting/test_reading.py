"""Finding trials, keeping one's place and reading charts in real Chromium, for each kind of sweep."""

import html
from dataclasses import replace

import pytest
from playwright.sync_api import expect
from ray import tune

import raytrain
from raytrain import Sweep, report
from raytrain.errors import Failure
from raytrain.reporting.report_files import write_page, write_report
from raytrain.state.findings import Confirmation, Contender
from raytrain.state.objective import Constraint, Objective
from raytrain.state.trial import RAW
from raytrain.storage.folder import Folder
from raytrain.storage.trial_logs import TrialLogs
from tests.reporting.browsing import (
    CHROMIUM,
    chart_in,
    cut_off,
    opened,
    place_of,
    place_on_line,
    settle,
    table_of,
)
from tests.reporting.recorded import RATES, by_rate, cut_short, recorded, with_more_keys
from tests.reporting.replayed import bowl, replayed, sized
from tests.support.curves import job_for, play
from tests.support.running import state_in

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")]
expect.set_options(timeout=60_000)


def shown(tab, state, folder):
    write_report(state, Folder(folder))
    return opened(tab, folder / "report.html")


def count_for(page, words):
    page.fill("#table input", words)
    return int(page.inner_text("#table output").replace("none", "0").split()[-1])


def chosen_by_click(page, place):
    page.mouse.click(*place)
    name = page.inner_text("#chosen h2").split()[0].rstrip(":")
    page.keyboard.press("Escape")
    settle(page)
    return name


def test_the_filter_compares_numbers_as_numbers_and_an_error_as_a_phrase(tab, tmp_path):
    space = {"optim.lr": tune.choice([3e-4, 3e-3, 0.0123456]), "model.dropout": tune.choice([0.0, 0.05, 0.1])}
    state = recorded(space | {"optim.name": tune.choice(["adam", "adamw"])}, by_rate, 40, stop=True)
    for trial, message in zip(
        state.trials[1:4], ["out of memory", "memory of out", "no x=3 here"], strict=True
    ):
        trial.status, trial.failure = "failed", Failure(message)
    page, troubles = shown(tab, state, tmp_path)
    rows = [
        trial.segments[0].params | {"status": trial.status, "mse": trial.objective} for trial in state.trials
    ]
    for words, holds in {
        "dropout=0": lambda row: row["model.dropout"] == 0,
        "lr=3e-4": lambda row: row["optim.lr"] == 3e-4,
        "optim.lr = 0.0123": lambda row: row["optim.lr"] == 0.0123456,
        "0.05": lambda row: row["model.dropout"] == 0.05,
        "lr<3e-3": lambda row: row["optim.lr"] < 3e-3,
        "lr>=.003 dropout!=0.1": lambda row: row["optim.lr"] >= 3e-3 and row["model.dropout"] != 0.1,
        "mse > 1.5": lambda row: (row["mse"] or 0) > 1.5,
        "name=adam": lambda row: row["optim.name"] == "adam",
        "stopped adam": lambda row: (row["status"], row["optim.name"]) == ("stopped", "adam"),
    }.items():
        assert 0 < count_for(page, words) == sum(map(holds, rows)) < 40, words
    phrases = ["out of memory", "status=failed Out of", "memory", "no x=3", "memory out"]
    assert [count_for(page, words) for words in phrases] == [1, 1, 2, 1, 0] and troubles == []


def test_a_zoom_the_focus_the_sorting_and_the_filter_outlast_a_refresh_and_a_reload(tab, tmp_path):
    def write(trials):
        running = replace(state, trials=trials, status="running")
        write_page(running, Folder(tmp_path), TrialLogs(Folder(tmp_path)), 1)

    def view():
        return chart_in(page, "curves").evaluate("(chart) => chart.layout.yaxis.range")

    state = recorded(RATES, lambda values: 10 * values["optim.lr"], 50)
    worse = [trial for trial in state.trials if trial.is_baseline or trial in state.ranking()[-12:]]
    write(worse)
    page, troubles = opened(tab, tmp_path / "report.html")
    whole, box = view(), page.locator("#curves .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 300, box["y"] + 220, steps=4)
    page.mouse.up()
    zoomed = view()
    assert whole[0] < zoomed[0] < zoomed[1] < whole[1] and page.is_hidden("#chosen")
    page.fill("#table input", "completed")
    page.click("#table th:has-text('optim.lr')")
    page.focus(f"#row-{worse[-1].id} button")

    write(state.trials)
    expect(page.locator("#table output")).to_contain_text("of 50")
    assert page.inner_text(":focus") == worse[-1].id and not page.inner_text("#table output").startswith(
        "1 to"
    )
    assert view() == zoomed
    rows = table_of(page)
    page.reload()
    settle(page)
    assert (table_of(page), page.input_value("#table input"), view()) == (rows, "completed", zoomed)
    assert page.inner_text("th[aria-sort=ascending]") == "optim.lr"
    page.hover("#curves .chart")
    page.click("#curves [data-title='Reset the axes']")
    assert view() != zoomed and troubles == []


def test_a_phone_shows_every_value_and_says_where_there_is_more(phone, tmp_path):
    state = with_more_keys(recorded({"optim.lr": tune.loguniform(1e-7, 1e-4)}, by_rate, 20), 9)
    page, troubles = shown(phone, state, tmp_path)
    assert page.locator("#verdict table").evaluate(
        "(t) => t.parentNode.scrollHeight <= t.parentNode.clientHeight"
    )
    assert page.locator("#verdict tbody tr:visible").count() == 11
    assert cut_off(page, "#verdict :is(td, p, h2), #ranges td") == []
    assert "right" in page.get_attribute("#table .scrolling", "data-more")
    page.tap("#table tbody button")
    expect(page.locator("#chosen")).to_have_attribute("data-more", "below")
    assert cut_off(page, "#chosen dd") == []
    page.locator("#chosen").evaluate("(panel) => panel.scrollTo(0, 1e6)")
    expect(page.locator("#chosen")).to_have_attribute("data-more", "")
    page.tap("#chosen >> text=Close")

    names = page.locator("main > section").evaluate_all("(all) => all.map((each) => `#${each.id}`)")
    assert page.locator("nav a").evaluate_all("(all) => all.map((each) => each.hash)") == names
    page.tap("nav a[href='#parallel']")
    settle(page)
    assert abs(page.locator("#parallel").bounding_box()["y"]) < 2
    assert cut_off(page, "#parallel .main-svg") == [] and troubles == []


def test_a_log_axis_has_labels_where_the_results_lie_and_a_line_can_be_clicked(tab, tmp_path):
    state = recorded(RATES, lambda values: values["optim.lr"] - 0.8, 6, curve=lambda share: 0.05 / share**2)
    page, troubles = shown(tab, state, tmp_path)
    chart = chart_in(page, "curves")
    labels = list(map(float, chart.locator(".ytick text").all_text_contents()))
    assert chart.evaluate("(chart) => chart.layout.yaxis.type") == "log" and sum(x < 1 for x in labels) >= 3
    state = recorded(RATES, lambda values: 20 * values["optim.lr"], 3)
    chart = chart_in(shown(tab, state, tmp_path / "apart")[0], "curves")
    assert chosen_by_click(page, place_on_line(chart, "t000")) == "t000" and troubles == []


def test_a_front_has_room_labels_and_rings_to_click_beside_an_outlier_and_a_limit(tab, tmp_path):
    def curve(params, number):
        latency = 5000 if params["y"] > 0.8 else 1 + 9 * params["x"] + params["y"]
        return {
            RAW: {"loss": (900 if params["y"] > 0.8 else 2) - params["x"] + 1 / number, "latency": latency}
        }

    objective = Objective("loss", "min", [Objective("latency", "min")], [Constraint("latency", "<=", 8.0)])
    state = replayed(curve, objective=objective, trials=16, search="sobol", scheduler="fifo")
    for trial in state.ranking():
        trial.weights = f"weights/{trial.id}"
    page, troubles = shown(tab, state, tmp_path)
    chart, front = chart_in(page, "trade-offs"), state.pareto_front()
    assert max(trial.best.metrics["latency"] for trial in state.trials) == 5000 and len(front) > 2
    (left, top), (right, bottom) = (place_of(chart, trial.id) for trial in (front[-1], front[0]))
    assert (
        right - left > 0.4 * chart.bounding_box()["width"]
        and bottom - top > 0.3 * chart.bounding_box()["height"]
    )
    assert {"Pareto front", "winner"} <= set(chart.locator(".legendtext").all_text_contents())
    assert front[0].id in chart.locator(".textpoint").all_text_contents()
    assert chosen_by_click(page, (left - 8, top)) == front[-1].id
    assert "missed latency <= 8" in page.inner_text("#verdict") and troubles == []


def test_a_lane_of_a_lineage_can_be_clicked(tab, tmp_path):
    state = play(job_for(RATES, scheduler="pbt", trials=6))
    state.ranking()[0].weights = "weights/leader"
    page, troubles = shown(tab, state, tmp_path)
    chart = chart_in(page, "lineage")
    clone = next(trial for trial in state.trials if trial.segments[1:])
    x, y = place_on_line(chart, clone.id)
    assert chosen_by_click(page, (x - 30, y)) == clone.id
    assert page.locator("#ranges").count() == 0 and troubles == []


def test_sizes_stay_apart_in_the_table_and_each_has_its_charts(tab, tmp_path):
    state = replayed(sized(*[bowl({"x": 0.3})] * 2), proxies=[{"width": 16}], trials=40)
    page, troubles = shown(tab, state, tmp_path)
    page.click("#table th:has-text('loss')")
    count, rows = min(len(state.at_size()), 15), table_of(page)
    assert [row["size"] for row in rows] == ["full"] * count + ["proxy 0"] * (15 - count)
    assert count_for(page, "size=proxy") == len(state.at_size(0))
    page.click("#table tbody button")
    assert "width16" in page.text_content("#chosen dl")
    headings = [text.split(",")[0] for text in page.locator("#keys h3").all_text_contents()]
    assert set(headings) == {"At full size", "On the proxy width=16"}
    assert page.locator("#curves .chart").count() == 2 and troubles == []


def test_a_trial_over_folds_shows_each_run_also_in_a_notebook(tab, tmp_path):
    command = [
        "awk",
        "-v",
        "x={x}",
        "-v",
        "f={fold}",
        'BEGIN { print "loss", x + f; print "loss", x + f / 2 }',
    ]
    space, goal = {"x": tune.grid_search([1, 2])}, ("loss", "min")
    sweep = Sweep(
        command=command, space=space, objective=goal, pattern=r"loss (\S+)", average_over={"fold": [0, 1, 2]}
    )
    sweep.run(out=tmp_path / "out", no_ray=True, scheduler="fifo")
    (tmp_path / "notebook.html").write_text(raytrain.results(tmp_path / "out")._repr_html_())
    page, troubles = tab
    page.goto((tmp_path / "notebook.html").as_uri())
    frame = page.frame_locator("iframe")
    frame.locator("nav a", has_text="Trials").click()
    frame.locator("#table input").fill("x<2")
    frame.locator(f"#row-{state_in(tmp_path / 'out').winner().id}").click()
    expect(frame.locator("#chosen .legendtext")).to_have_text(["fold=0", "fold=1", "fold=2"])
    assert "fold=22" in frame.locator("#chosen dl").text_content() and troubles == []


def test_a_killed_sweep_has_no_running_trial_in_the_table_or_a_chart(tab, tmp_path):
    state = recorded(RATES, lambda values: 0, 6)
    state.status, state.in_training = "running", ["t004"]
    for trial in state.trials[4:]:
        cut_short(trial, 3)

    def statuses():
        legend = set(chart_in(page, "curves").locator(".legendtext").all_text_contents())
        return [count_for(page, f"status={word}") for word in ("running", "paused")], legend & {
            "running",
            "paused",
        }

    page, troubles = shown(tab, state, tmp_path)
    assert statuses() == ([1, 1], {"running", "paused"})
    Folder(tmp_path).write("sweep.json", state.to_json())
    assert not report.main([str(tmp_path)])
    page.reload()
    assert statuses() == ([0, 2], {"paused"}) and page.inner_text(".badge") == "Interrupted"
    assert "6 trials" in page.inner_text("#keys h3 >> nth=0") and troubles == []


def test_a_comparison_ends_at_each_winner_and_fits_a_phone(phone, tmp_path):
    sweeps = {
        name: recorded(RATES, by_rate, 8, seed=n) for n, name in enumerate(["plain", "confirmed", "third"])
    }
    second = sweeps["confirmed"].ranking()[1]
    sweeps["confirmed"].confirmation = Confirmation(
        [1, 2], [Contender(second.id, [1.0, 1.1], 1.05, 0.1)], second.id, "unknown"
    )
    sweeps["third"].spec.code_digest = "edited"
    for name, state in sweeps.items():
        Folder(tmp_path / name).write("sweep.json", state.to_json())
    assert not report.main([*(str(tmp_path / name) for name in sweeps), f"--out={tmp_path}/all.html"])
    page, troubles = opened(phone, tmp_path / "all.html")
    traces = chart_in(page, "progress").evaluate("(chart) => chart.data")
    found = page.locator("tr:has-text('found after') td").all_text_contents()
    for (name, state), text in zip(sweeps.items(), found, strict=True):
        line, star = (trace for trace in traces if html.unescape(trace["name"]) == name)
        winner = state.winner()
        assert line["y"][-1] == star["y"][0] == pytest.approx(winner.objective) and star["text"] == [
            winner.id
        ]
        assert star["x"][0] == pytest.approx(float(text.split()[0]), abs=0.05)
    assert page.locator("#setup tbody th").all_text_contents() == ["the code and its files", "fresh seeds"]
    assert cut_off(page, "td") == [] and troubles == []
