from collections import Counter
from contextlib import closing
from functools import partial

import pytest

from mtl_core.executors.dispatch import MAX_ATTEMPTS, dispatch_items
from mtl_core.executors.local import InlineExecutor, ThreadExecutor


@pytest.fixture
def executor():
    with closing(ThreadExecutor(2)) as executor:
        executor.lost_worker_errors = (ChildProcessError,)
        yield executor


def test_each_item_is_yielded_once_with_its_result(executor):
    results = dispatch_items(executor, [3, 0, 3, 2], lambda item: partial(pow, item, 2))
    assert sorted(results) == [(0, 0), (2, 4), (3, 9), (3, 9)]


def test_item_is_taken_only_after_previous_result_is_consumed():
    items = iter("abc")
    results = dispatch_items(InlineExecutor(), items, lambda item: item.upper)
    assert next(results) == ("a", "A")
    assert list(items) == ["b", "c"]


def test_can_start_next_delays_items_despite_idle_worker(executor):
    events = []

    def create_call(item):
        events.append(f"start {item}")
        return item.upper

    for item, _ in dispatch_items(executor, "ab", create_call, can_start_next=lambda: len(events) % 2 == 0):
        events.append(f"end {item}")
    assert events == ["start a", "end a", "start b", "end b"]


def test_item_of_lost_worker_is_retried_up_to_max_attempts(executor):
    attempt_counts = Counter()

    def run_crashing_call(crash_count):
        attempt_counts[crash_count] += 1
        if attempt_counts[crash_count] <= crash_count:
            raise ChildProcessError
        return "done"

    crash_counts = [0, MAX_ATTEMPTS - 1, MAX_ATTEMPTS]
    results = dict(dispatch_items(executor, crash_counts, lambda count: partial(run_crashing_call, count)))
    assert [results[count] for count in crash_counts] == ["done", "done", None]
    assert [attempt_counts[count] for count in crash_counts] == [1, MAX_ATTEMPTS, MAX_ATTEMPTS]


def test_other_error_propagates(executor):
    with pytest.raises(ZeroDivisionError):
        list(dispatch_items(executor, [0], lambda item: partial(divmod, 1, item)))
