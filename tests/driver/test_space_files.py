import pytest

from raytrain.driver.space_files import read_sweep
from raytrain.errors import InputError
from raytrain.tune import main
from tests.support.running import TOY, job_of

HEAD = "from ray import tune\nfrom raytrain import Sweep\n"


def sweep_of(space, more=""):
    return f"{HEAD}sweep = Sweep({str(TOY)!r}, {{{space}}}{more})\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (sweep_of("'optim.lr': tune.uniform(0.1, 0.01)"), "optim.lr: the range is reversed"),
        (sweep_of("'optim.lr': tune.loguniform(0.1, 0.01)"), "optim.lr: the range is reversed"),
        (sweep_of("'model.width': tune.randint(4, 4)"), "model.width: the range is empty"),
        (sweep_of("'ema.decay': tune.choice([0.9, 1])"), "ema.decay must be at least 0 and below 1"),
        (sweep_of("'ema.decay': tune.uniform(0.9, 1)"), "ema.decay must be at least 0 and below 1"),
        (sweep_of("'optim.lr': tune.loguniform(0, 1)"), "line 3: "),
        (sweep_of("'seed': tune.choice([1]), 'optim.lr': tune.loguniform(0, 1)"), "line 3: "),
        (sweep_of("'optim': {\n'eps': 1,\n'lr': tune.loguniform(\n0, 1)}"), "line 5: "),
        (sweep_of("'optim.lr': tune.loguniform('1e-4', 1)"), "line 3: "),
        (sweep_of("'optim.lr': tune.choice([])"), "optim.lr: the choice has no options"),
        (sweep_of("'optim.lrr': tune.uniform(0.1, 1)"), "did you mean 'optim.lr'?"),
        (sweep_of("'seed': tune.choice([1]),\n'seed': tune.choice([2])"), "line 4: found duplicate key seed"),
        (sweep_of("'optim.lr': 1, 'optim': {'lr': 2}"), "the key optim.lr twice"),
        (sweep_of("", ", trails=3"), "line 3: Sweep.__init__() got an unexpected keyword argument 'trails'"),
        (sweep_of("'optim.lr' tune.uniform(0.1, 1)"), "space.py, line 3: "),
        (HEAD + "  sweep = 1", "space.py, line 3: unexpected indent"),
        (HEAD + "\0", "space.py"),
        (HEAD, "space.py must define `sweep = raytrain.Sweep(...)`"),
        (HEAD + "sweep = {}", "space.py must define `sweep = raytrain.Sweep(...)`"),
    ],
    ids=lambda text: text[-40:],
)
def test_a_mistake_ends_the_command_with_one_line_that_names_it(tmp_path, capsys, source, expected):
    (tmp_path / "space.py").write_text(source)
    assert main([str(tmp_path / "space.py"), "--dry-run"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert expected in line


def test_a_bug_in_the_file_keeps_its_traceback(tmp_path, capsys):
    (tmp_path / "space.py").write_text(HEAD + "int('many')\n")
    assert main([str(tmp_path / "space.py")]) == 1
    assert 'space.py", line 3' in capsys.readouterr().err


def test_a_file_saved_on_windows_finds_its_config_from_anywhere(tmp_path):
    (tmp_path / "base.yaml").write_text(f"extends: {TOY}\nseed: 7\n")
    source = HEAD + "sweep = Sweep('base.yaml', {'optim.lr': tune.loguniform(1e-3, 1e-1)})\n"
    (tmp_path / "rates.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    job = job_of(read_sweep(str(tmp_path / "rates.py"), None))
    assert (job.spec.space_file, job.spec.config["seed"], job.spec.space["optim.lr"].log) == (
        str(tmp_path / "rates.py"),
        7,
        True,
    )


def test_what_is_not_a_space_is_refused(tmp_path):
    (tmp_path / "space.json").write_text("{}")
    for name, expected in [
        (tmp_path / "space.json", "a search space is a Python file or"),
        (tmp_path / "missing.py", "no such file"),
        ("difusion", "did you mean 'diffusion'"),
        (TOY, "is a config, not a search space"),
    ]:
        with pytest.raises(InputError, match=expected):
            read_sweep(str(name), None)
