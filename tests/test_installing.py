"""raytrain installed outside its checkout, with the dependencies of this environment."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.running import ROOT, command, rows

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def pip(*arguments):
    offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *offline], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_shipped_sweep_runs_by_name(tmp_path, source):
    if source == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    site, elsewhere = tmp_path / "site-packages", tmp_path / "elsewhere"
    pip("install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"), "--target", site)
    elsewhere.mkdir()
    where = {"cwd": elsewhere, "env": {"PYTHONPATH": str(site)}}
    # Both install the same files, so one start of Ray shows that its workers find them.
    flags = ["--trials", 2, "--out", "out", *(["--no-ray"] if source == "git" else [])]
    command("tune", "diffusion", "train.steps=3", "model.sampler.steps=2", *flags, **where)
    assert len(rows(elsewhere / "out", "trials")) == 2
    assert f"{site}/raytrain/shipped/configs/diffusion.yaml" in (elsewhere / "out/sweep.json").read_text()
    command("init", "mine", **where)
    assert Path(elsewhere / "mine/config.yaml").exists()
    assert len(list(site.glob("raytrain/families/*/data/NOTICE"))) >= 4
