"""A swept function, in the form in which it reaches a trial's process."""

import inspect
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from raytrain.errors import require
from raytrain.trainables.script.command import TrialValues
from raytrain.trainables.script.environment import in_mirror


@dataclass(frozen=True)
class Function:
    pickled: bytes
    # The function takes `seed` and `trial_dir` only if it names them as parameters.
    takes: list[str]
    # The function's process must find modules where the caller's program does.
    search_path: list[Path]

    @staticmethod
    def of(function: Callable) -> "Function":
        import cloudpickle

        require(callable(function), f"function must be a function, got {function!r:.60}")
        parameters = list(inspect.signature(function).parameters.values())
        takes = [each.name for each in parameters[1:] if each.name in ("seed", "trial_dir")]
        try:
            inspect.signature(function).bind({}, **dict.fromkeys(takes))
        except TypeError as error:
            require(
                False, f"the function must take a dict of values, and may take seed and trial_dir: {error}"
            )
        # A space file is imported under a name of its own, which no other process knows.
        modules = [
            m for name, m in list(sys.modules.items()) if getattr(m, "__raytrain_file__", None) == name
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickled = cloudpickle.dumps(function)
        except (TypeError, pickle.PicklingError) as error:
            require(False, f"the function uses a value that cannot be sent to another process: {error}")
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
        return Function(pickled, takes, [Path(entry).resolve() for entry in sys.path])

    def prepare(
        self, values: TrialValues, metric: str, origin: Path, folder: Path, scratch: Path
    ) -> list[str]:
        """Write the call into `scratch`, and give its command. `folder` stands in for `origin`."""
        named = {name: values.seed if name == "seed" else Path(values.trial_dir) for name in self.takes}
        moved = (in_mirror(path, origin, folder) for path in self.search_path)
        call = list(map(str, moved)), self.pickled, values.nested, named, metric
        (scratch / "call").write_bytes(pickle.dumps(call))
        return [sys.executable, str(Path(__file__).with_name("call.py")), str(scratch / "call")]
