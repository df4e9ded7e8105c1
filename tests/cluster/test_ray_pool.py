"""The pool's bookkeeping, with stand-ins for Ray and for the clock."""

import queue
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.cluster import ray_pool
from raytrain.cluster.capacity import fit
from raytrain.cluster.pool import worker_of
from raytrain.cluster.worker import Ready
from raytrain.config.schema import ScalingConfig
from raytrain.errors import RunError
from raytrain.messages import End, StartRequest, WorkerLost


class WorkerGroup:
    def __init__(self, name, size):
        self.workers = [f"{name}/{number}" for number in range(size)]
        self.is_dismissed = self.has_started = self.has_ended = self.has_timed_out = False

    def has_given_up_waiting(self):
        return self.has_timed_out

    def failed_workers(self):
        return {self.workers[0]}

    def cause_of_exit(self):
        return "the process died"


class RayBackend:
    def __init__(self, cpus, groups=8, concurrency=None, fills_packs=True):
        self.cpus = self.free_cpus = cpus
        self.events, self.started = queue.SimpleQueue(), []
        self.pool = ray_pool.RayPool(
            self, fit(ScalingConfig(), self.nodes()), concurrency, groups, 600, fills_packs
        )

    def nodes(self, without=()):
        return [{"CPU": self.cpus}] if "a" not in without else []

    def address_of(self, node):
        return node

    def free(self):
        return [{"CPU": self.free_cpus}]

    def start_group(self, size, without):
        self.started.append(WorkerGroup(f"s-{len(self.started)}", size))
        self.started[-1].without = set(without)
        return self.started[-1]

    def post(self, slot, message):
        assert any(worker_of(slot) in group.workers for group in self.groups())

    def dismiss(self, worker):
        next(group for group in self.started if worker in group.workers).is_dismissed = True

    def groups(self):
        return [group for group in self.started if not (group.is_dismissed or group.has_ended)]

    def sizes(self):
        return [len(group.workers) for group in self.groups()]

    def tell(self, event):
        self.events.put(event)
        return self.pool.receive(0)

    def start(self, *groups, node="a"):
        for group in groups:
            group.has_started = True
            for slot in group.workers:
                assert self.tell((slot, Ready(node))) == []

    def end(self, group):
        group.has_ended = True
        return self.tell(group)

    def occupy(self, *slots):
        for slot in slots:
            self.pool.send(slot, StartRequest("t", 1, config={}))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(ray_pool, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("cpus", "concurrency", "trials", "total"),
    [(4, None, 50, 4), (64, 8, 50, 8), (64, None, 3, 3), (999, None, 500, 500)],
)
def test_the_whole_demand_is_asked_for_at_once_by_a_bounded_number_of_trainers(
    cpus, concurrency, trials, total
):
    backend = RayBackend(cpus, concurrency=concurrency)
    backend.pool.want(trials)
    assert (sum(backend.sizes()), len(backend.sizes())) == (total, min(total, 8))


def test_waiting_groups_go_first_then_idle_ones_and_never_busy_ones():
    backend = RayBackend(3)
    backend.pool.want(3)
    busy, waiting, idle = backend.started
    backend.start(busy, idle)
    backend.occupy(backend.pool.slots()[0])
    backend.pool.want(2)
    assert waiting.is_dismissed and backend.groups() == [busy, idle]
    backend.pool.want(1)
    assert idle.is_dismissed and backend.groups() == [busy]


def test_a_dead_group_is_replaced_and_only_its_failed_slot_is_blamed():
    backend = RayBackend(3, groups=1)
    backend.pool.want(3)
    (group,) = backend.started
    backend.start(group)
    first, second, _ = backend.pool.slots()
    backend.occupy(first, second)
    assert dict(backend.end(group)) == {
        first: WorkerLost("the process died", True, "a"),
        second: WorkerLost("the process died", False, "a"),
    }
    backend.pool.send(first, End())
    backend.pool.want(3)
    assert backend.sizes() == [3] and backend.pool.slots() == []


def test_a_slot_is_held_until_it_is_freed_and_its_name_is_never_used_again():
    backend = RayBackend(1)
    backend.pool.want(1)
    backend.start(*backend.started)
    (slot,) = backend.pool.slots()
    backend.occupy(slot)
    assert not backend.pool.slots()
    backend.pool.send(slot, End())
    (following,) = backend.pool.slots()
    assert following != slot and worker_of(following) == worker_of(slot)


def test_a_node_is_avoided_only_while_there_is_another():
    backend = RayBackend(1)
    backend.nodes = lambda without=(): [{"CPU": 1} for node in "ab" if node not in without]
    backend.pool.want(2)
    on_a, on_b = backend.started
    backend.start(on_a, node="a")
    backend.start(on_b, node="b")
    assert backend.pool.avoid("a") and not backend.pool.avoid("b")
    backend.pool.want(2)
    assert list(map(worker_of, backend.pool.slots())) == on_b.workers and backend.groups() == [on_b]
    backend.end(on_b)
    backend.pool.want(2)
    assert backend.started[-1].without == {"a"}
    backend.pool.admit("a")
    backend.pool.want(2)
    assert [group.without for group in backend.groups()] == [set(), set()]


def packed_backend(workers=2, size=4, **options):
    backend = RayBackend(workers, groups=1, **options)
    backend.pool.want(workers * size, size)
    backend.start(*backend.started)
    return backend


@pytest.mark.parametrize(("trials", "workers"), [(3, 1), (4, 1), (5, 2), (99, 8)])
def test_no_more_workers_are_paid_for_than_the_packs_need(trials, workers):
    backend = RayBackend(8)
    backend.pool.want(trials, 4)
    assert sum(backend.sizes()) == workers


def test_a_size_that_nobody_has_set_leaves_no_gpu_idle():
    backend = RayBackend(8, fills_packs=False)
    backend.pool.want(12, 16)
    assert sum(backend.sizes()) == 8


def test_packs_fill_evenly_up_to_the_concurrency_and_the_size_of_the_moment():
    pool = (backend := packed_backend(concurrency=7)).pool
    assert [worker_of(slot) for slot in pool.slots()] == (backend.started[0].workers * 4)[:7]
    backend.occupy(*pool.slots()[:3])
    pool.want(8, 2)
    assert list(map(worker_of, pool.slots())) == ["s-0/1"]


def test_a_crash_in_a_pack_counts_against_none_of_its_trials_and_halves_it():
    pool = (backend := packed_backend()).pool
    backend.occupy(*pool.slots())
    losses = backend.end(backend.started[0])
    assert len(losses) == 8 and not any(lost.counts_as_failure for _, lost in losses)
    assert {(worker_of(slot), lost.pack_limit) for slot, lost in losses} == {("s-0/0", 2), ("s-0/1", None)}


def test_workers_that_never_start_end_the_sweep_at_the_third_try():
    backend = RayBackend(1)
    with pytest.raises(RunError, match="workers keep failing to start: the process died"):
        for _ in range(5):
            backend.pool.want(1)
            backend.end(backend.started[-1])
    assert len(backend.started) == 3


def test_a_trainer_that_has_waited_in_vain_is_no_failed_start():
    backend = RayBackend(1)
    for _ in range(5):
        backend.pool.want(1)
        backend.started[-1].has_timed_out = True
        backend.end(backend.started[-1])
    assert len(backend.started) == 5


def test_the_slots_follow_nodes_that_join_and_leave(clock):
    backend = RayBackend(8)
    for backend.cpus, total in ((8, 8), (20, 20), (4, 4), (0, 1)):
        clock.now += 10
        backend.pool.want(100)
        assert sum(backend.sizes()) == total


def test_a_large_group_gives_way_to_the_room_that_there_is(clock):
    backend = RayBackend(80)
    backend.free_cpus = 3
    backend.pool.want(80)
    clock.now += 61
    backend.pool.want(80)
    assert sorted(backend.sizes()) == [3, 7, *[10] * 7]


def test_a_wait_is_explained_and_ends_only_while_no_trial_has_room(clock, capsys):
    backend = RayBackend(2)
    backend.free_cpus = 0
    backend.pool.want(2)
    assert "busy cluster: a trial needs 1 worker with 1 CPU, 0 GPU; free are 0 CPU" in capsys.readouterr().err
    backend.start(backend.started[0])
    clock.now += 1000
    backend.pool.receive(0)
    assert "Waiting for room for 1 more trial" in capsys.readouterr().err
    backend.end(backend.started[0])
    clock.now += 601
    with pytest.raises(RunError, match=r"no room for a trial after 10.0 min.*scaling.wait_seconds"):
        backend.pool.receive(0)


@given(
    st.lists(
        st.tuples(st.sampled_from(["want", "start", "send", "free", "end"]), st.integers(0, 11)),
        min_size=20,
    ),
    st.sampled_from([1, 3]),
)
def test_each_slot_is_held_until_it_is_freed_or_lost_whatever_happens(moves, pack_size):
    backend, unanswered = RayBackend(12, groups=2), set()

    def settle(answers):
        for slot, _ in answers:
            unanswered.remove(slot)

    for move, number in moves:
        living = [group for group in backend.started if not group.has_ended]
        group = living[number % len(living)] if living else None
        if move == "want":
            backend.pool.want((number + 1) * pack_size, pack_size)
        elif move == "start" and group and not group.has_started:
            backend.start(group)
        elif move == "send":
            unanswered.update(chosen := backend.pool.slots()[: number + 1])
            backend.occupy(*chosen)
        elif move == "free" and unanswered:
            unanswered.remove(slot := sorted(unanswered)[number % len(unanswered)])
            backend.pool.send(slot, End())
        elif move == "end" and group:
            # Failed starts would end the sweep, which another test shows.
            group.has_timed_out = True
            settle(backend.end(group))
        assert len(backend.groups()) <= 4
        assert unanswered.isdisjoint(backend.pool.slots())
        assert set(map(worker_of, [*unanswered, *backend.pool.slots()])) <= {
            slot for c in backend.groups() for slot in c.workers
        }
