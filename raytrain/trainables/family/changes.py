"""Which changes to a family's config a resume can take."""

from raytrain.config.schema import LENGTHS
from raytrain.config.trees import Tree, differences, flatten, within
from raytrain.state.spec import SweepSpec

# These keys change where and how fast a trial runs, not what it learns. Code and data are compared by
# content, and so is the objective, which a config may name or leave to its family.
_FREE = ["objective"]
_FREE += ["wandb", "data.cache", "data.loader_workers", "data.prefetch_batches", "ema.on_cpu"]
_FREE += ["train.checkpoint_every_steps", "train.figures_every_steps", "train.compile", "train.init_from"]
_FREE += ["scaling.cpus_per_worker", "scaling.gpus_per_worker", "scaling.accelerator_type"]
_FREE += ["scaling.wait_seconds", "scaling.reuse_workers", "train.log_every_steps", "train.capture"]
_FREE += ["scaling.trials_per_worker", "train.keep_every_steps", "train.keep_every_epochs"]


def conflicts(old: SweepSpec, new: SweepSpec, defaults: Tree) -> list[str]:
    """A key that is newer than the old sweep had its default there."""
    if old.script:
        return ["it swept a script"]
    scaling, found = new.config["scaling"], []
    free = _FREE if scaling["scale_batch"] or scaling["scale_lr"] else [*_FREE, "scaling.workers"]
    values = flatten(new.config)
    stored = {key: value for key, value in flatten(defaults).items() if key in values} | flatten(old.config)
    for key, (was, now) in differences(stored, values).items():
        is_longer = not new.is_sweep and key in LENGTHS and was and now and now > was
        is_moved = key == "family" and was.rpartition("/")[2] == now.rpartition("/")[2]
        is_moved |= within(key, "data") and key.endswith("path")
        is_moved |= any(within(named, key) for named in old.file_digests.keys() & new.file_digests.keys())
        if not (within(key, *free) or is_longer or is_moved):
            found.append(f"{key} was {was}, now {now}")
    return found
