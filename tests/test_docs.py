"""The manual's examples run, and its references hold."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from raytrain.__main__ import COMMANDS
from raytrain.config.trees import flatten, within
from raytrain.config.typed import plain
from tests.support.running import ROOT, TOY, load_config, rows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NAMED_FILE = re.compile(r'```\w+ title="(.+?)"\n(.*?)```', re.DOTALL)


def write_files_of(page, folder):
    files = NAMED_FILE.findall((ROOT / page).read_text())
    for name, content in files:
        (folder / name).write_text(content)
    return [name for name, _ in files]


def commands_of(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text().replace("\\\n", ""), re.DOTALL)
    lines = [line for block in blocks for line in block.splitlines()]
    return [f"python -m {line}" for line in lines if line.startswith("raytrain ")]


def run_here(line):
    _, _, _, command, *arguments = shlex.split(line, comments=True)
    assert import_module(f"raytrain.{command}").main(arguments) == 0


def run_in_shell(line, folder):
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(
        line, shell=True, cwd=folder, env=os.environ | path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_first_example_sweeps_a_script_in_one_command(tmp_path):
    shutil.copytree(ROOT / "examples/scripts", tmp_path / "examples/scripts")
    (line,), (constants,) = commands_of("README.md"), commands_of("docs/scripts.md")
    assert "Command: python examples/scripts/printing.py --lr=" in run_in_shell(line, tmp_path)
    assert "best/command.sh" in run_in_shell(constants, tmp_path)


@pytest.mark.slow
def test_the_common_tasks_of_a_script(tmp_path):
    write_files_of("docs/tasks.md", tmp_path)
    lines = [line for line in commands_of("docs/tasks.md") if "mine" not in line]
    first, *_, driven = [run_in_shell(line, tmp_path) for line in [*lines, "python drive.py"]]
    assert "On 5 fresh seeds" in first
    assert (tmp_path / "runs/spot/best/files/last.npz").exists()
    assert (tmp_path / "runs/folds/best/files/fold=2/last.npz").exists()
    assert {row["proxy"] for row in rows(tmp_path / "runs/proxy", "trials")} == {0, None}
    assert "on fresh seeds" in (tmp_path / "comparison.html").read_text()
    assert "{'lr': " in driven


@pytest.mark.slow
def test_the_example_for_users_of_optuna_runs(tmp_path):
    (name,) = write_files_of("docs/comparison.md", tmp_path)
    assert "{'lr': " in run_in_shell(f"python {name}", tmp_path)


@pytest.fixture
def scaffold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("raytrain.trainables.family.measure._TIMED_SECONDS", 0)
    run_here("python -m raytrain init .")
    return tmp_path


@pytest.mark.ray
@pytest.mark.slow
def test_the_page_on_your_own_model_leads_to_a_confirmed_winner(tmp_path):
    write_files_of("docs/own-model.md", tmp_path)
    lines = ["python script.py", *commands_of("docs/own-model.md"), "python use.py"]
    printed = "".join(run_in_shell(line, tmp_path) for line in lines)
    assert all(words in printed for words in ("Time:", "On 3 fresh seeds", '"accuracy": 0.9', "tensor([["))
    assert (tmp_path / "runs/digits/report.html").exists()


@pytest.mark.ray
@pytest.mark.slow
def test_the_last_of_the_common_tasks_sweeps_the_scaffold(tmp_path):
    for line in commands_of("docs/tasks.md"):
        if "mine" in line:
            run_in_shell(line, tmp_path)
    (out,) = (tmp_path / "runs").iterdir()
    assert {row["status"] for row in rows(out, "trials")} == {"completed", "stopped"}


def test_the_example_spaces_pass_a_dry_run(scaffold, capsys):
    for name in write_files_of("docs/search-spaces.md", scaffold):
        run_here(f"python -m raytrain tune {name} --dry-run")
    printed = capsys.readouterr().out
    assert "only if optim.name is sgd" in printed
    assert "steps 400, 800, 1600" in printed


def test_the_example_config_extends_the_scaffolds(scaffold):
    (name,) = write_files_of("docs/config.md", scaffold)
    config = load_config(name)
    assert (config.train.steps, config.train.batch_size, config.ema.start_step) == (3600, 64, 100)


def test_the_example_model_folder_is_scored_and_predicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in commands_of("docs/results.md"):
        run_here(line)
    assert (tmp_path / "actions/action_chunks.npy").exists()


@pytest.mark.slow
def test_the_example_run_gives_other_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in commands_of("docs/weights.md"):
        run_here(line)
    assert (
        len({(tmp_path / n / "weights.safetensors").read_bytes() for n in ("last", "halfway", "longer")}) == 3
    )


def test_the_config_page_lists_exactly_the_keys_that_exist():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE)
    listed = {key for cell in cells for key in re.findall(r"`(.+?)`", cell)}
    existing = {key for key in flatten(plain(load_config(TOY))) if not within(key, "model")}
    assert listed == existing | {"model", "loss_weights", "optim.models", "optim.options", "optim.groups"}


def test_every_flag_of_every_command_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    sources = [(ROOT / "raytrain" / f"{name}.py").read_text() for name in (*COMMANDS, "command_line")]
    flags = set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', "".join(sources)))
    assert "--dry-run" in flags
    assert flags - set(re.findall(r"--[\w-]+", manual)) == set()


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"
