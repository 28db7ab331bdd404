"""The ordering rules, without sockets."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvconductor.streams.ordering import ATTEMPTS, BEYOND_CHANCE, LONG_REPLAY, Ordering


class Bench:
    """Records what an Ordering does: numbers are batches, words are marks. `life` tells publishers apart."""

    def __init__(self, *, can_replay, position=None):
        self.ordering = Ordering(self, can_replay=can_replay, position=position)
        self.requests = []
        self.open_request = None
        self._done = []

    def done(self):
        self._collect()
        done, self._done = self._done, []
        return done

    def live(self, *numbers, life="a"):
        for number in numbers:
            self.ordering.live(number, f"{life} {number}".encode())

    def replay(self, *numbers, life="a", end=True):
        asked = len(self.requests)
        for number in numbers:
            if len(self.requests) == asked:  # a new request closes the socket of this one
                self.ordering.replayed(number, f"{life} {number}".encode())
        if end and len(self.requests) == asked:
            self.ordering.replay_ended()

    def reconnect(self):
        self.ordering.disconnected()
        self.ordering.connected()

    def mark(self, what):
        self._collect()
        self._done.append(what)

    def ask(self, first):
        self.requests.append(first)
        self.open_request = first

    def stop_asking(self):
        self.open_request = None

    def _collect(self):
        self._done += [int(payload.split()[1]) for payload in self.ordering.due]
        self.ordering.due.clear()


def after(*numbers, can_replay):
    bench = Bench(can_replay=can_replay)
    bench.live(*numbers)
    bench.done()
    return bench


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ([0, 1, 2], [0, 1, 2]),
        ([1, 2], ["began_at_one", 1, 2]),
        ([5, 6], ["gap", 5, 6]),
        ([0, 3], [0, "gap", 3]),
        ([0, 1, 0], [0, 1, "restarted", 0]),
        ([0, 0], [0, "restarted", 0]),
        ([1, 2, 1], ["began_at_one", 1, 2, "restarted", "began_at_one", 1]),
        ([50, 3], ["gap", 50, "restarted", "gap", 3]),
    ],
)
def test_live_numbers_without_replay(numbers, expected):
    bench = Bench(can_replay=False)
    bench.live(*numbers)
    assert bench.done() == expected


@pytest.mark.parametrize(
    ("last", "number", "expected"),
    [
        (2, 3, ["away", "gap", 3, "back"]),
        (BEYOND_CHANCE - 2, 999, ["away", "gap", 999, "back"]),
        (BEYOND_CHANCE - 1, 1000, ["away", 1000, "back"]),
        (2000, 2002, ["away", "gap", 2002, "back"]),
        (2, 0, ["away", "restarted", 0]),
    ],
)
def test_without_replay_only_a_high_next_number_proves_who_is_back(last, number, expected):
    bench = after(*range(last + 1), can_replay=False)
    bench.reconnect()
    bench.live(number)
    assert (bench.done(), bench.ordering.counters.gaps) == (expected, "gap" in expected)


def test_blocks_are_hidden_while_a_slow_replay_holds_batches_back():
    bench = after(0, can_replay=True)
    bench.live(2)
    bench.ordering.replay_is_slow()
    bench.replay(1)
    assert bench.done() == ["away", 1, 2, "back"]


def test_a_batch_that_comes_both_ways_applies_once():
    bench = Bench(can_replay=True)
    bench.ordering.connected()
    bench.live(2)
    bench.replay(0, 1, 2, 3)
    bench.live(3, 4)
    assert (bench.done(), bench.requests) == ([0, 1, 2, 3, 4], [0])


def test_live_batches_wait_while_a_gap_is_filled():
    bench = after(0, can_replay=True)
    bench.live(3, 4)
    assert (bench.done(), bench.requests) == ([], [1])
    bench.replay(1, 2, 3)
    assert (bench.done(), bench.open_request, bench.ordering.counters.gaps) == ([1, 2, 3, 4], None, 1)


def test_a_replay_that_skips_is_asked_again_from_the_first_missing():
    bench = after(0, can_replay=True)
    bench.live(9)
    for first in range(1, 8):  # each makes progress, so more than ATTEMPTS are allowed
        bench.replay(first, first + 2)
    bench.replay(8)
    assert (bench.done(), bench.requests) == (list(range(1, 10)), list(range(1, 9)))


@pytest.mark.parametrize("fail", [Ordering.replay_stalled, Ordering.replay_ended])
def test_a_gap_is_given_up_after_a_few_requests(fail):
    bench = after(0, can_replay=True)
    bench.live(3, 4)
    for _ in range(ATTEMPTS):
        fail(bench.ordering)
    assert (bench.done(), bench.requests, bench.open_request) == (["gap", 3, 4], [1] * ATTEMPTS, None)
    assert bench.ordering.counters.missed_batches == 2


def test_a_late_joiner_takes_what_the_buffer_still_has():
    bench = Bench(can_replay=True)
    bench.ordering.connected()
    for _ in range(ATTEMPTS):
        bench.replay(7, 8)
    assert (bench.done(), bench.open_request) == (["gap", 7, 8], None)


def test_a_long_replay_may_have_lost_its_tail():
    bench = Bench(can_replay=True)
    bench.ordering.connected()
    bench.replay(*range(LONG_REPLAY))
    bench.replay(LONG_REPLAY)
    assert (bench.requests, bench.open_request) == ([0, LONG_REPLAY], None)


def test_half_a_history_is_hidden_when_the_rest_never_comes():
    bench = Bench(can_replay=True)
    bench.ordering.connected()
    bench.replay(0, 1, end=False)
    while bench.open_request is not None:
        bench.ordering.replay_stalled()
    assert bench.done() == [0, 1, "away"]
    bench.live(2)
    assert bench.done() == [2, "back"]


def test_a_dead_replay_socket_does_not_hold_up_a_whole_live_stream():
    bench = Bench(can_replay=True)
    bench.ordering.connected()
    bench.live(0, 1)
    assert bench.done() == [0, 1]
    bench.ordering.replay_stalled()
    assert (bench.done(), bench.open_request) == ([], None)


def test_the_same_publisher_is_back_only_once_it_has_caught_up():
    bench = after(0, 1, can_replay=True)
    bench.reconnect()
    bench.replay(1, 2, 3)
    assert (bench.done(), bench.requests) == (["away", 2, 3, "back"], [1])


def test_another_publisher_that_has_reached_the_same_number_is_told_by_its_bytes():
    bench = after(0, 1, can_replay=True)
    bench.reconnect()
    bench.live(2, life="b")
    bench.replay(1, 2, life="b")
    bench.replay(0, 1, 2, life="b")
    assert (bench.done(), bench.requests) == (["away", "restarted", 0, 1, 2], [1, 0])


def test_a_publisher_that_has_not_reached_the_last_number_is_new():
    bench = after(0, 1, can_replay=True)
    bench.reconnect()
    bench.replay()
    assert (bench.done(), bench.requests) == (["away", "restarted"], [1, 0])


def test_a_publisher_that_cannot_replay_the_last_batch_is_not_trusted():
    bench = after(0, 1, can_replay=True)
    bench.reconnect()
    for _ in range(ATTEMPTS):
        bench.replay(2, 3)
    assert bench.done() == ["away", "gap", 2, 3, "back"]


@pytest.mark.parametrize(("life", "expected"), [("a", [3]), ("b", ["restarted", "gap", 2, 3])])
def test_a_peers_position_overlaps_the_live_batches(life, expected):
    bench = Bench(can_replay=False, position=after(0, 1, 2, can_replay=False).ordering.position)
    bench.live(1, 2, 3, life=life)
    assert bench.done() == expected


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["send", "send", "lose", "cut", "restart", "replay", "skip"]), max_size=40))
def test_with_a_whole_buffer_the_core_gets_exactly_the_last_publishers_history(steps):
    bench = Bench(can_replay=True)
    bench.ordering.connected()
    life, sent, may_skip = 0, 0, True
    for step in [*steps, "send", *["replay"] * 4]:
        if step == "send":
            bench.live(sent, life=life)
        sent += step in ("send", "lose")
        if step == "restart":
            life, sent = life + 1, 0
        if step in ("cut", "restart"):
            bench.reconnect()
        if step in ("replay", "skip") and bench.open_request is not None:
            numbers = list(range(bench.open_request, sent))
            skips = step == "skip" and may_skip and len(numbers) > 2
            may_skip = not skips
            bench.replay(*(numbers[:1] + numbers[2:] if skips else numbers), life=life)
    done = bench.done()
    since_restart = done[len(done) - done[::-1].index("restarted") :] if "restarted" in done else done
    assert [each for each in since_restart if each not in ("away", "back")] == list(range(sent))
    assert (bench.ordering.hidden, bench.open_request) == (False, None)


def test_a_short_replay_does_not_overtake_live_batches_that_are_still_in_the_socket():
    before = Bench(can_replay=False)
    before.live(0, 1, 2)
    bench = Bench(can_replay=True, position=before.ordering.position)
    bench.ordering.connected()
    bench.live(1)
    for _ in range(ATTEMPTS):
        bench.replay(5, 6)
    bench.live(2, 3, 4, 5, 6)
    assert bench.done() == [3, 4, 5, 6]
