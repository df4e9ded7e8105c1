import pytest

from raytrain.config.paths import manifest_of
from raytrain.errors import InputError

FILES = ["data/keep.csv", "data/x.csv", "lib/data", "lib/old.ckpt", "runs/a/log.txt", "train.py"]


@pytest.fixture
def project(tmp_path):
    for name in [*FILES, "__pycache__/a.pyc", "env/pyvenv.cfg", "out/sweep.json"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def sent(folder, is_project=True):
    return [name.partition("/")[2] for name in manifest_of(folder, is_project)]


def test_files_that_git_ignores_are_sent_and_generated_ones_are_not(project):
    (project / ".gitignore").write_text("data/\n*.ckpt\n")
    assert sent(project) == FILES


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_rayignore_leaves_files_out_of_a_scripts_folder(project, encoding, newline):
    lines = ["runs/", "# Données", "", "*.ckpt ", "/data/*", "!keep.csv"]
    (project / ".rayignore").write_bytes(newline.join(lines).encode(encoding))
    assert sent(project) == ["data/keep.csv", "lib/data", "train.py"]


def test_a_bad_pattern_is_refused_with_its_file(project):
    (project / ".rayignore").write_text("runs\\")
    with pytest.raises(InputError, match=r"\.rayignore.*runs"):
        sent(project)


def test_a_data_folder_is_sent_whole(project):
    (project / "data/.rayignore").write_text("*")
    assert sent(project / "data", is_project=False) == ["keep.csv", "x.csv"]
