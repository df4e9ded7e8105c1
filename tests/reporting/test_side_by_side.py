import pytest
from ray import tune

from raytrain import report
from raytrain.reporting.side_by_side import differences, findings, names_of, results, winning_values
from tests.reporting.recorded import RATES, by_rate, recorded


@pytest.fixture
def sweeps():
    decays = {"optim.weight_decay": tune.choice([0.1, 0.2])}
    return {"decays": recorded(decays, lambda values: 1, 3), "rates": recorded(RATES, by_rate, 8)}


def test_the_better_sweep_is_named_with_each_ones_values(sweeps):
    best, other = (sweeps[name].winner() for name in ("rates", "decays"))
    headline = findings(sweeps)[0]
    assert headline.startswith("rates ") and "best mse" in headline and f"{best.objective:.4g}" in headline
    assert dict(results(sweeps))["its score"] == [f"{other.objective:.4g}", f"{best.objective:.4g}"]
    assert dict(winning_values(sweeps))["optim.lr"] == ["0.01", f"{best.segments[0].params['optim.lr']:.4g}"]
    assert dict(differences(sweeps))["optim.lr"] == ["0.01", "swept: 0.0001 to 0.1, log scale"]


def test_scores_that_cannot_be_compared_are_not_ranked(sweeps):
    sweeps["rates"].spec.data_fingerprint, sweeps["decays"].spec.data_fingerprint = "a", "b"
    assert "on different data" in findings(sweeps)[0]
    sweeps["rates"] = recorded(RATES, by_rate, 3, mode="max")
    assert "different objectives" in findings(sweeps)[0]
    sweeps["rates"] = recorded(RATES, lambda values: None, 3)
    assert findings(sweeps)[1:] == ["rates has no winner."]


def test_sweeps_go_by_the_shortest_names_that_differ():
    assert names_of(["/a/x/out", "s3://b/y/out?region=z"]) == ["x/out", "y/out"]


def test_the_command_writes_one_page_and_refuses_mistakes(sweeps, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sweeps["lost"] = recorded(RATES, lambda values: None, 3)
    for name, state in sweeps.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "sweep.json").write_bytes(state.to_json())
    assert report.main(list(sweeps)) == 0
    assert "rates found the best mse" in (tmp_path / "comparison.html").read_text()
    for words, cause in [
        (["rates", "./rates"], "named twice"),
        (["rates", "missing"], "not the folder of a sweep"),
        (["rates", "--out", "a.html"], "is for comparing"),
        (["rates", "decays", "--out", "rates/sweep.json"], "must name an .html file"),
    ]:
        assert report.main(words) == 2 and cause in capsys.readouterr().err
