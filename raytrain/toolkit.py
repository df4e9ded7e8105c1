"""The helpers of the built-in families. They are public, so that a family can be copied and edited."""

from raytrain.config.ranges import require_not_negative, require_positive
from raytrain.config.schema import Config, HeldOutDataConfig
from raytrain.data.array_files import (
    checked_suffix,
    finite_float32,
    open_hdf5,
    plain_arrays,
    read_arrays,
    require_keys,
)
from raytrain.data.datasets import Arrays, Batch, Data, in_order, take
from raytrain.data.file_facts import cached_per_file
from raytrain.data.points.files import read_points
from raytrain.errors import InputError, RunError, import_extra, require
from raytrain.model.checkpoint_files import (
    load_renamed,
    read_checkpoint,
    renamed_state_dict,
    require_settings,
    state_dict_in,
)

__all__ = [
    "Arrays",
    "Batch",
    "Config",
    "Data",
    "HeldOutDataConfig",
    "InputError",
    "RunError",
    "cached_per_file",
    "checked_suffix",
    "finite_float32",
    "import_extra",
    "in_order",
    "load_renamed",
    "open_hdf5",
    "plain_arrays",
    "read_arrays",
    "read_checkpoint",
    "read_points",
    "renamed_state_dict",
    "require",
    "require_keys",
    "require_not_negative",
    "require_positive",
    "require_settings",
    "state_dict_in",
    "take",
]
