"""A classifier that streams its shards, and trains with Adadelta. Run make_shards.py first."""

import json
import random
from itertools import islice

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset, get_worker_info

import raytrain
from raytrain import Family


class Shards(IterableDataset):
    """With `state_dict`, a resume opens the shard where it was. Without, it would read the pass again."""

    def __init__(self, files):
        self.files, self.epoch = sorted(files), 0
        self.start = self.position = (0, 0)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        files, worker = random.Random(self.epoch).sample(self.files, len(self.files)), get_worker_info()
        self.position, self.start = self.start, (0, 0)
        return self.items(files[worker.id :: worker.num_workers] if worker else files, *self.position)

    def items(self, files, first_file, first_line):
        for number in range(first_file, len(files)):
            with files[number].open() as lines:
                for count, line in islice(
                    enumerate(lines, 1), first_line if number == first_file else 0, None
                ):
                    self.position, item = (number, count), json.loads(line)
                    yield torch.tensor(item["pixels"]).view(1, 8, 8) / 16, item["label"]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class Classifier(Family):
    objective = ("cross_entropy", "min")

    def __init__(self, config, train):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU())
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 4 * 4, 10))

    @staticmethod
    def load_data(config):
        return {split: Shards(config.data.path.glob(f"{split}-*.jsonl")) for split in ("train", "val")}

    def forward(self, batch):
        images, labels = batch
        logits = self.head(self.features(images))
        raytrain.log({"accuracy": (logits.argmax(1) == labels).float().mean()})
        return {"cross_entropy": F.cross_entropy(logits, labels)}
