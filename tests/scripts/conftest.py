import sys
import textwrap

import pytest

from raytrain import Sweep
from raytrain.driver.sweep import Source
from tests.support.running import state_in


@pytest.fixture
def sweep(tmp_path):
    """Sweeps `source` as a script, without Ray. It can use json, os, signal, sys, time and raytrain."""

    def sweep(source, arguments, space, *overrides, run=None, **settings):
        header = "import json, os, signal, sys, time, raytrain\n"
        (tmp_path / "train.py").write_text(header + textwrap.dedent(source))
        command = [sys.executable, tmp_path / "train.py", *arguments.split()]
        settings = {"objective": ("loss", "min"), "_source": Source(None, tmp_path)} | settings
        made = Sweep(command=command, space=space, **settings)
        made.run(*overrides, **{"out": tmp_path / "out", "no_ray": True} | (run or {}))
        return state_in(tmp_path / "out")

    return sweep
