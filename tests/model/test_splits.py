"""Loading data, knowing what it depends on, and doing without it."""

import copy
import dataclasses
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split

from raytrain.config.access import call_watched
from raytrain.data.fingerprints import checksum_of
from raytrain.errors import InputError
from raytrain.model.build import build_family
from raytrain.model.input_spec import example_items, infer_input_spec
from raytrain.model.splits import DatasetCache
from tests.support.driving import configured
from tests.support.habits import Augmented, Lazy
from tests.support.toy import Toy


@pytest.mark.parametrize(
    ("function", "keys"),
    [
        (lambda config: 1, set()),
        (lambda config: (config.seed, config.optim.schedule.warmup), {"seed", "optim.schedule.warmup"}),
        (lambda config: config.model.width or config.model.items, {"model.width"}),
        (lambda config: config.ema.decays, {"ema.decay"}),
        (lambda config: config.loss_weights.get("mse"), {"loss_weights"}),
        (lambda config: dataclasses.asdict(config.nan), {"nan.policy", "nan.max_resets"}),
        (lambda config: dict(vars(config.nan)), {"nan"}),
        (lambda config: copy.deepcopy(config.nan), {"nan"}),
        (lambda config: config.data, {"data"}),
        (lambda config: lambda section=config.model: section.width, {"model"}),
    ],
)
def test_the_watcher_finds_every_key_that_a_result_may_depend_on(function, keys):
    assert call_watched(function, configured())[1] == keys


def test_a_watched_function_gets_an_ordinary_copy_of_the_config():
    config = configured()

    def meddle(seen):
        assert seen == config and isinstance(seen.train, type(config.train))
        seen.train.batch_size = 1
        return seen

    kept, keys = call_watched(meddle, config)
    assert "" in keys and type(kept.train) is type(config.train)
    assert config == configured()


def test_a_section_that_cannot_be_watched_counts_as_a_whole():
    @dataclasses.dataclass
    class Derived:
        side: int = 2

        def __post_init__(self):
            self.area = self.side**2

    @dataclasses.dataclass(slots=True)
    class Slotted:
        area: int = 4

    for section in (Derived(), Slotted()):
        config = dataclasses.replace(configured(), model=section)
        assert call_watched(lambda config: config.model.area, config) == (4, {"model"})


def test_data_is_loaded_again_only_when_a_key_that_it_read_changes():
    keeper = DatasetCache()
    first = keeper.load(configured())
    assert keeper.keys == {"model.items", "data.path"}
    assert keeper.load(configured("optim.lr=0.5", "model.width=3", "seed=2")) is first
    assert len(keeper.load(configured("model.items=9"))["train"]) == 9


class RandomlySplit(Toy):
    @staticmethod
    def load_data(config):
        return dict(zip(["train", "val"], random_split(torch.arange(30), [20, 10]), strict=True))


def test_a_random_split_is_the_same_for_every_seed():
    first, second = (DatasetCache().load(configured(f"seed={seed}", family=RandomlySplit)) for seed in (0, 1))
    assert first["val"].indices == second["val"].indices


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    fingerprints = []
    for place, last in [("here", 0), ("there", 0), ("edited", 1e-9)]:
        values = np.ones((92, 3))
        values[-1, -1] += last
        (tmp_path / place).mkdir()
        np.save(tmp_path / place / "x.npy", values)
        fingerprints.append(DatasetCache().fingerprint(configured(f"data.path={tmp_path / place / 'x.npy'}")))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


class Unseedable(Augmented):
    def __getitem__(self, index):
        return self.source[index][0] + np.random.default_rng().random()


class OwnGenerator(Toy):
    @staticmethod
    def load_data(config):
        return {name: Unseedable(data) for name, data in Toy.load_data(config).items()}


@pytest.mark.parametrize("family", [Lazy, OwnGenerator])
def test_augmentation_is_not_taken_for_a_change_of_the_data(family):
    keeper = DatasetCache()
    assert checksum_of(keeper.load(configured(family=family))) == keeper.checksum


def test_a_change_in_place_is_noticed():
    keeper = DatasetCache()
    (splits := keeper.load(configured()))["train"].tensors[0].mul_(2)
    assert checksum_of(splits) != keeper.checksum


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (([1], [2]), "must return .* got tuple"),
        ({"train": [1], "val": None}, "must return a split 'val', but returns train"),
        ({"train": [1], "valid": [2]}, "did you mean 'val'"),
        ({"train": [1], "val": []}, "'val' has no items"),
        ({"train": (item for item in [1]), "val": [1]}, "an IterableDataset or a DataLoader, got generator"),
    ],
)
def test_unusable_splits_are_explained(splits, message, monkeypatch):
    monkeypatch.setattr(Toy, "load_data", lambda config: splits)
    with pytest.raises(InputError, match=message):
        DatasetCache().load(configured(family=Toy))


class Statistics(Toy):
    keep = None

    def __init__(self, config, train):
        super().__init__(config, train)
        self.keep(torch.stack([x for x, _ in train]))


@pytest.mark.parametrize(
    ("keep", "is_sufficient"),
    [
        (lambda self, x: self.register_buffer("mean", x.mean(0)), True),
        (lambda self, x: setattr(self, "width", x.shape[1]), True),
        (lambda self, x: setattr(self, "mean", x.mean(0)), False),
        (lambda self, x: setattr(self.head, "scales", [float(x.std())]), False),
        (lambda self, x: self.register_buffer("mean", x.mean(0), persistent=False), False),
        (lambda self, x: setattr(self, "codes", nn.Embedding(len(x), 2)), False),
        (lambda self, x: x[5], False),
    ],
)
def test_example_items_are_offered_only_where_they_restore_the_whole_family(keep, is_sufficient, monkeypatch):
    monkeypatch.setattr(Statistics, "keep", keep)
    config = configured(family=Statistics)
    train = DatasetCache().load(config)["train"]
    assert (infer_input_spec(config, build_family(config, train), train) is not None) == is_sufficient


def test_example_items_have_the_form_of_an_item_after_a_trip_through_json():
    config = configured()
    item = {"x": torch.ones(2, 3).half(), "more": (np.arange(4), "name", 3)}
    form = infer_input_spec(config, build_family(config, TensorDataset(torch.ones(1))), [item])
    made = example_items(json.loads(json.dumps(form)))[0]
    assert (made["x"].shape, made["x"].dtype) == ((2, 3), torch.half)
    assert (made["more"][0].shape, made["more"][0].dtype, made["more"][1:]) == ((4,), np.int64, ("", 0))
