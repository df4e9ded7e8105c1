"""Patching and watching the processes that trials run in, which `monkeypatch` does not reach."""

import pickle
import sys
from dataclasses import dataclass

import cloudpickle

from raytrain.driver import sweep
from raytrain.trainables import family
from raytrain.trainables.family.trainable import FamilyTrainable
from raytrain.trainables.family.workload import FamilyWorkload


@dataclass(frozen=True)
class PatchedWorkload(FamilyWorkload):
    patches: bytes = b""

    def start_device(self, worker):
        for patch in pickle.loads(self.patches):
            patch()
        super().start_device(worker)


class Tally:
    """A list that any process can add to."""

    def __init__(self, file):
        self._file = file
        self.clear()

    def add(self, value=1):
        with self._file.open("a") as file:
            print(value, file=file)

    def clear(self):
        self._file.write_text("")

    def __iter__(self):
        return iter(map(int, self._file.read_text().split()))

    def __len__(self):
        return len(self._file.read_text().split())


class Children:
    """Each patch is a function that every child calls before it begins."""

    def __init__(self, monkeypatch, folder):
        self._patches, self._folder, workload = [], folder, FamilyTrainable.workload

        def patched(trainable):
            return PatchedWorkload(**vars(workload(trainable)), patches=cloudpickle.dumps(self._patches))

        monkeypatch.setattr(FamilyTrainable, "workload", patched)

    def call(self, function):
        self._patches.append(function)

    def setattr(self, owner, name, value):
        self._patches.append(lambda: setattr(owner, name, value))

    def wrap(self, owner, name, wrapper):
        """`wrapper` gets the original, and then the arguments."""

        def patch():
            original = getattr(owner, name)
            setattr(owner, name, lambda *given, **named: wrapper(original, *given, **named))

        self._patches.append(patch)

    def count(self, owner, name, value=lambda *given: 1):
        """Gives a `Tally` with an entry for each call."""
        tally = Tally(self._folder / f"{name}-{len(self._patches)}")
        self.wrap(owner, name, lambda original, *given: (tally.add(value(*given)), original(*given))[1])
        return tally

    def undo(self):
        self._patches.clear()


def use_preload_of_tests():
    package = "tests.support" + ".simulated_gpu" * ("tests.support.simulated_gpu" in sys.modules)
    FamilyWorkload.preload = sweep.PRELOAD = family.PRELOAD = f"{package}.preload"
