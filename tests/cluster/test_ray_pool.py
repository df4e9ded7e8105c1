"""The pool's bookkeeping, with stand-ins for Ray and for the clock."""

import queue
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.cluster import ray_pool
from raytrain.cluster.capacity import fit
from raytrain.cluster.pool import Breakdown, Lost
from raytrain.config.schema import ScalingConfig
from raytrain.errors import Failure, RunError
from raytrain.training.orders import Order, Outcome


class Crew:
    def __init__(self, name, size):
        self.slots = [f"{name}/{number}" for number in range(size)]
        self.is_killed = self.is_dismissed = self.has_started = self.has_ended = False

    def kill(self):
        self.is_killed = True

    def is_placed(self):
        return self.has_started

    def failed_slots(self):
        return {self.slots[0]}

    def cause_of_end(self):
        return "the process died"


class Site:
    def __init__(self, cpus, crews=8, concurrency=None):
        self.cpus = self.free_cpus = cpus
        self.events, self.hired = queue.SimpleQueue(), []
        self.pool = ray_pool.RayPool(self, "s", fit(ScalingConfig(), self.nodes()), concurrency, crews, 600)

    def nodes(self):
        return [{"CPU": self.cpus}]

    def free(self):
        return [{"CPU": self.free_cpus}]

    def hire(self, name, size):
        self.hired.append(Crew(name, size))
        return self.hired[-1]

    def post(self, slot, order):
        next(crew for crew in self.hired if slot in crew.slots).is_dismissed |= order is None

    def crews(self):
        return [crew for crew in self.hired if not (crew.is_killed or crew.is_dismissed or crew.has_ended)]

    def sizes(self):
        return [len(crew.slots) for crew in self.crews()]

    def tell(self, event):
        self.events.put(event)
        return self.pool.receive(0)

    def start(self, *crews):
        for crew in crews:
            crew.has_started = True
            for slot in crew.slots:
                assert self.tell((slot, None)) == []

    def end(self, crew):
        crew.has_ended = True
        return self.tell(crew)

    def occupy(self, *slots):
        for slot in slots:
            self.pool.send(slot, Order("t", 1))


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
    site = Site(cpus, concurrency=concurrency)
    site.pool.want(trials)
    assert (sum(site.sizes()), len(site.sizes())) == (total, min(total, 8))


def test_waiting_crews_go_first_then_idle_ones_and_never_busy_ones():
    site = Site(3)
    site.pool.want(3)
    busy, waiting, idle = site.hired
    site.start(busy, idle)
    site.occupy(*busy.slots)
    site.pool.want(2)
    assert waiting.is_killed and site.crews() == [busy, idle]
    site.pool.want(1)
    assert idle.is_dismissed and not idle.is_killed and site.crews() == [busy]


def test_a_dead_crew_is_replaced_and_only_its_failed_slot_is_blamed():
    site = Site(3, crews=1)
    site.pool.want(3)
    (crew,) = site.hired
    site.start(crew)
    first, second, _ = crew.slots
    site.occupy(first, second)
    assert site.end(crew) == [
        (first, Lost("the process died", True)),
        (second, Lost("the process died", False)),
    ]
    assert site.tell((second, Outcome())) == []
    site.pool.want(3)
    assert site.sizes() == [3] and site.pool.slots() == []


def test_a_breakdown_that_two_ranks_report_is_answered_once():
    site = Site(2, crews=1)
    site.pool.want(2)
    (crew,) = site.hired
    site.start(crew)
    site.occupy(*crew.slots)
    failed = Outcome(failure=Failure("boom"))
    answers = dict(site.tell((crew.slots[1], Breakdown(failed))))
    assert answers[crew.slots[1]] is failed and not answers[crew.slots[0]].is_to_blame
    assert crew.is_killed
    assert site.tell((crew.slots[1], Breakdown(failed))) == site.end(crew) == []


def test_workers_that_never_start_end_the_sweep_at_the_third_try():
    site = Site(1)
    with pytest.raises(RunError, match="workers keep failing to start: the process died"):
        for _ in range(5):
            site.pool.want(1)
            site.end(site.hired[-1])
    assert len(site.hired) == 3


def test_the_slots_follow_nodes_that_join_and_leave(clock):
    site = Site(8)
    for site.cpus, total in ((8, 8), (20, 20), (4, 4), (0, 1)):
        clock.now += 10
        site.pool.want(100)
        assert sum(site.sizes()) == total


def test_a_large_crew_gives_way_to_the_room_that_there_is(clock):
    site = Site(80)
    site.free_cpus = 3
    site.pool.want(80)
    clock.now += 61
    site.pool.want(80)
    assert sorted(site.sizes()) == [3, 7, *[10] * 7]


def test_a_wait_is_explained_and_ends_only_while_no_trial_has_room(clock, capsys):
    site = Site(2)
    site.free_cpus = 0
    site.pool.want(2)
    assert "busy cluster: a trial needs 1 worker with 1 CPU, 0 GPU; free are 0 CPU" in capsys.readouterr().err
    site.start(site.hired[0])
    clock.now += 1000
    site.pool.receive(0)
    assert "Waiting for room for 1 more trial" in capsys.readouterr().err
    site.end(site.hired[0])
    clock.now += 601
    with pytest.raises(RunError, match=r"no room for a trial after 10.0 min.*scaling.wait_seconds"):
        site.pool.receive(0)


@given(
    st.lists(
        st.tuples(st.sampled_from(["want", "start", "send", "answer", "break", "end"]), st.integers(0, 11)),
        min_size=20,
    )
)
def test_each_order_gets_exactly_one_answer_whatever_happens(moves):
    site, unanswered = Site(12, crews=2), set()

    def settle(answers):
        for slot, _ in answers:
            unanswered.remove(slot)

    with suppress(RunError):
        for move, number in moves:
            living = [crew for crew in site.hired if not crew.has_ended]
            crew = living[number % len(living)] if living else None
            if move == "want":
                site.pool.want(number + 1)
            elif move == "start" and crew and not crew.has_started:
                site.start(crew)
            elif move == "send":
                unanswered.update(chosen := site.pool.slots()[: number + 1])
                site.occupy(*chosen)
            elif move in ("answer", "break") and unanswered:
                answer = Outcome() if move == "answer" else Breakdown(Outcome())
                settle(site.tell((sorted(unanswered)[number % len(unanswered)], answer)))
            elif move == "end" and crew:
                settle(site.end(crew))
            assert len(site.crews()) <= 4
            assert unanswered.isdisjoint(site.pool.slots())
            assert unanswered | set(site.pool.slots()) <= {slot for c in site.crews() for slot in c.slots}
