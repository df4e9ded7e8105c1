"""The helpers of the built-in families. They are public, so that a family can be copied and edited."""

from raytrain.config.ranges import require_not_negative, require_positive
from raytrain.config.schema import Config, HeldOutConfig
from raytrain.data.array_files import (
    checked_suffix,
    finite_float32,
    open_hdf5,
    plain_arrays,
    read_arrays,
    require_keys,
)
from raytrain.data.datasets import Arrays, Batch, Data, in_order, take
from raytrain.data.file_facts import remembered
from raytrain.data.points.files import read_points
from raytrain.errors import InputError, RunError, import_extra, require
from raytrain.model.checkpoint_files import (
    load_renamed,
    read_checkpoint,
    renamed,
    require_settings,
    state_dict_in,
)
