from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from raytrain import seeds
from raytrain.config.schema import Config, TrainConfig
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.containers import select_rows, to_device
from raytrain.data.datasets import Arrays, in_order, shape_groups, take
from raytrain.data.pieces import split_rows
from raytrain.errors import InputError
from tests.support.driving import assert_identical, configured, drive, finish, trained
from tests.support.habits import Augmented, Lazy, LazyBatches, MixedShapes, Ragged
from tests.support.toy import Toy


class Shaped(list):
    def item_shapes(self):
        return self


def plan_of(shapes, seed=0, **train):
    return BatchSchedule(Config("toy", TrainConfig(**train), seed), Shaped(shapes))


def epoch_of(plan, epoch):
    steps = range(epoch * plan.epoch_steps, (epoch + 1) * plan.epoch_steps)
    return [plan.order.indices(step).tolist() for step in steps]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 9), st.integers(0, 99))
def test_an_epoch_has_each_item_once_in_batches_of_one_shape(shapes, size, seed):
    plan = plan_of(shapes, seed, epochs=3, batch_size=size)
    epochs = [epoch_of(plan, epoch) for epoch in range(3)]
    for batches in epochs:
        assert sorted(index for batch in batches for index in batch) == list(range(len(shapes)))
        assert all(len(batch) <= size and len({shapes[index] for index in batch}) == 1 for batch in batches)
        assert sum(len(batch) < size for batch in batches) <= len(set(shapes))
    # A resumed run asks for a later step first.
    assert epoch_of(plan_of(shapes, seed, epochs=3, batch_size=size), 2) == epochs[2]


@given(st.integers(8, 60), st.integers(1, 8), st.integers(1, 12))
def test_drop_last_and_the_cap_shorten_an_epoch(items, size, cap):
    plan = plan_of([0] * items, epochs=2, batch_size=size, drop_last=True, max_batches_per_epoch=cap)
    assert plan.total_steps == 2 * min(items // size, cap)
    indices = [index for batch in epoch_of(plan, 1) for index in batch]
    assert len(set(indices)) == len(indices) == size * plan.epoch_steps


def test_the_order_changes_with_the_epoch_and_the_seed():
    first, second = (plan_of([0] * 40, seed, epochs=2, batch_size=8) for seed in (0, 1))
    assert epoch_of(first, 1) != epoch_of(first, 0) != epoch_of(second, 0)


def test_drop_last_may_not_drop_everything():
    with pytest.raises(InputError, match=r"train\.drop_last.*train\.batch_size.*\b4\b.*\b3 items"):
        plan_of([0, 0, 0, 1], steps=1, batch_size=4, drop_last=True)


@given(st.integers(1, 200), st.none() | st.integers(1, 250))
def test_the_last_step_is_always_evaluated(steps, every):
    plan = plan_of([0], steps=steps, eval_every_steps=every)
    evaluated = [step for step in range(steps + 1) if plan.evaluates_at(step)]
    assert evaluated == [*range(plan.eval_every_steps, steps, plan.eval_every_steps), steps]
    assert list(map(plan.evaluation_number, evaluated)) == list(range(1, len(evaluated) + 1))


@given(st.integers(1, 70), st.integers(0, 70), st.integers(1, 9))
def test_pieces_cover_a_batch_and_never_outgrow_those_of_a_full_one(size, missing, parts):
    pieces = split_rows(range(5, 5 + size), parts, size + missing)
    largest = -(-(size + missing) // parts)
    assert [row for piece in pieces for row in piece] == list(range(5, 5 + size))
    assert len(pieces) <= parts and all(1 <= len(piece) <= largest for piece in pieces)
    assert size == 1 or largest < 3 or min(map(len, pieces)) > 1


@pytest.mark.parametrize("family", [Toy, Lazy, MixedShapes, Ragged])
def test_accumulating_gives_the_gradient_of_the_whole_batch(family):
    settings = ("optim={name: sgd, lr: 0.1, clip_norm: 0.5}", "train.batch_size=4", "model.items=23")
    whole, pieces = (
        trained(
            configured(*settings[: 2 + issubclass(family, Toy)], f"train.micro_batches={n}", family=family), 9
        )
        for n in (1, 3)
    )
    torch.testing.assert_close(pieces.state.save().tensors, whole.state.save().tensors)
    assert np.allclose(*(list(each.state.counters.terms.values()) for each in (pieces, whole)))


def test_a_short_batch_leaves_batch_norm_no_lone_item():
    trainer = trained(configured("model={batch_norm: true, items: 11}", "train.micro_batches=2"), steps=2)
    assert trainer.state.family.body[1].num_batches_tracked == 3


@pytest.mark.parametrize("family", [Lazy, LazyBatches])
def test_augmentation_depends_on_neither_loader_workers_nor_a_resume(family):
    short = "train={steps: 18, eval_every_steps: 9}"
    here = finish(configured(short, family=family))
    config = configured(short, "data.loader_workers=2", "train.checkpoint_every_steps=5", family=family)
    ahead = finish(config, finish(config, until=10).last.checkpoint)
    assert_identical(ahead.state, here.state)


def test_an_item_is_augmented_anew_in_each_epoch():
    feed = trained(configured("model.items=1", family=Lazy)).setup.loader
    first, again, second = (feed.micro_batches(step)[0].batch[0] for step in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, second)


class Unreadable(Augmented):
    def __getitem__(self, index):
        if index == 1:
            raise InputError("scan 1 is empty")
        return self.source[index]


class WithUnreadable(Toy):
    @staticmethod
    def load_data(config):
        splits = Toy.load_data(config)
        return splits | {"train": Unreadable(splits["train"])}


def test_an_error_in_a_loader_worker_arrives_as_it_was_raised():
    failure = drive(configured("data.loader_workers=1", family=WithUnreadable)).last.failure
    assert (failure.message, failure.is_input_error) == ("scan 1 is empty", True)


def test_coin_flips_of_numpy_and_torch_are_independent():
    agreements = 0
    for counter in range(200):
        seeds.seed_globals(seeds.derive(0, "item", counter))
        agreements += int(torch.randint(2, ())) == np.random.randint(2)
    assert 70 < agreements < 130


class Doubled(Arrays):
    def __getitem__(self, index):
        return {"x": 2 * self.tensors["x"][index]}


class Forwarding(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return {"x": -self.inner[index]["x"]}


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: Arrays(x=x),
        lambda x: TensorDataset(x, x[:, 0]),
        lambda x: Subset(Subset(TensorDataset(x), [5, 3, -1, 0]), np.array([2, 0, 1])),
        lambda x: Doubled(x=x),
        lambda x: Forwarding(Arrays(x=x)),
        list,
    ],
)
def test_a_batch_is_its_items_collated_and_shares_no_memory_with_them(make):
    values = torch.arange(14.0).view(7, 2)
    data = make(values)
    batch, expected = take(data, torch.tensor([2, 0])), default_collate([data[2], data[0]])
    values.zero_()
    torch.testing.assert_close(batch, expected)
    assert torch.cat([indices for indices, _ in in_order(data, 2)]).tolist() == list(range(len(data)))


def test_a_subset_keeps_the_shapes_of_its_items():
    groups = shape_groups(Subset(Shaped("abcab"), [4, 0, 1]))
    assert groups == [[0, 2], [1]]


def test_item_shapes_must_cover_every_item():
    class Short(list):
        def item_shapes(self):
            return self[1:]

    with pytest.raises(InputError, match=r"Short\.item_shapes.*\b3 items.*\b2\b"):
        shape_groups(Short("abc"))


def test_selecting_rows_keeps_the_form_of_a_batch():
    pair = namedtuple("Pair", "x names")
    batch = {"pair": pair(torch.arange(3), ["a", "b", "c"]), "scale": torch.tensor(2)}
    chosen = select_rows(batch, torch.tensor([2, 0]), 3)
    assert (chosen["pair"].x.tolist(), chosen["pair"].names, chosen["scale"]) == ([2, 0], ["c", "a"], 2)


def test_everything_that_can_move_goes_to_the_device():
    class Graphs:
        def to(self, device):
            return f"graphs on {device}"

    tensors, graphs, name = to_device([{"x": torch.ones(2)}, Graphs(), "a"], torch.device("meta"))
    assert (tensors["x"].is_meta, graphs, name) == (True, "graphs on meta", "a")


def test_a_loader_whose_workers_have_started_already_is_read_in_order():
    loader = DataLoader(TensorDataset(torch.arange(6)), 4, num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert [indices.tolist() for indices, _ in in_order(loader, 4)] == [[0, 1, 2, 3], [4, 5]]
