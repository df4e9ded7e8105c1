import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """Reference checkpoints and MRI volumes. NOTICE says where they come from."""
    folder = tmp_path_factory.mktemp("cases")
    with tarfile.open(Path(__file__).with_name("cases.tar.bz2")) as archive:
        archive.extractall(folder, filter="data")
    return folder
