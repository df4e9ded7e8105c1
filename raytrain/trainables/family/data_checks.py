"""Warning of ways to load the split `train` that do not give what the user expects."""

from contextlib import suppress
from itertools import islice

from torch.utils.data import DataLoader, IterableDataset

from raytrain import seeds
from raytrain.config.schema import Config, TrainConfig
from raytrain.data.containers import digest
from raytrain.data.datasets import Data, first_items, is_stream
from raytrain.output import logger

_COMPARED_ITEMS = 8


def check_loading(config: Config, train: Data) -> None:
    settings, is_loader = config.train, isinstance(train, DataLoader)
    workers = (train.num_workers if is_loader else 0) or config.data.loader_workers
    is_set = settings.micro_batches > 1 or settings.batch_size != TrainConfig.batch_size
    if is_loader and is_set and train.batch_size not in (None, settings.batch_size):
        logger.warning(
            f"train.batch_size is {settings.batch_size}, but your DataLoader gives batches of "
            f"{train.batch_size}. Those are what a step trains on, and what micro-batches and workers divide"
        )
    # Whatever fails here fails in training too, with its traceback.
    with suppress(Exception):
        if is_stream(train) and workers > 1 and _is_undivided(train):
            logger.warning(
                "the split 'train' does not divide itself among loader workers, so unless it makes its items "
                "up, each is read several times: use get_worker_info(), or at most one loader worker"
            )
        if not is_stream(train) and config.scaling.workers * max(workers, 1) > 1 and _has_generator(train):
            logger.warning(
                "the split 'train' draws from a generator of its own. If that has a seed, each of "
                "data.loader_workers and scaling.workers repeats the same draws: use the global generators "
                "of torch, NumPy or Python, which are seeded anew for each item"
            )


def _is_undivided(train: Data) -> bool:
    """Whether two loader workers give the same items once they also shuffle alike."""
    stream = train.dataset if isinstance(train, DataLoader) else train
    if not isinstance(stream, IterableDataset):
        return False

    def start(worker: int) -> None:
        if own := getattr(train, "worker_init_fn", None):
            own(worker)
        seeds.seed_globals(0)

    arguments: dict = {"num_workers": 2, "worker_init_fn": start, "multiprocessing_context": "fork"}
    digests = list(islice(DataLoader(stream, _COMPARED_ITEMS, collate_fn=digest, **arguments), 2))
    return len(digests) == 2 and digests[0] == digests[1] is not None


def _has_generator(train: Data) -> bool:
    if getattr(train, "worker_init_fn", None):
        return False
    digests = set()
    for _ in range(2):
        seeds.seed_globals(0)
        digests.add(digest(list(iter(first_items(train, 2)))))
    return len(digests) > 1
