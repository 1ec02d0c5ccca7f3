"""Concurrent promotions on a real store."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest

from mtl_core.evaluation.promotion import Promotion, compare_and_promote
from mtl_core.inference.task import Task
from mtl_core.tracking import registry

TIMEOUT = 30  # seconds


def register_versions(client, count):
    model_uri, tasks = client.create_logged_model("0", "model").model_uri, [Task("colour", ("red", "blue"))]
    run_ids = [client.create_run("0").info.run_id for _ in range(count)]
    return [
        registry.register_model(model_uri, name="shop", run_id=run_id, tasks=tasks, scores={}, description="")
        for run_id in run_ids
    ]


@pytest.mark.parametrize(("late_score", "expected_champion"), [(0.941, 2), (0.98, 3)])
def test_challenger_is_compared_again_if_champion_moved(client, late_score, expected_champion):
    _, early, late = register_versions(client, 3)
    scores, compared_numbers = {1: 0.9, 2: 0.963, 3: late_score}, []
    is_late_comparing, is_early_promoted = Event(), Event()

    def compare_late(champion):
        compared_numbers.append(champion.number)
        is_late_comparing.set()
        assert is_early_promoted.wait(TIMEOUT)
        return Promotion(promoted=late_score > scores[champion.number], reason="")

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(compare_and_promote, late, compare_late)
        assert is_late_comparing.wait(TIMEOUT)
        compare_and_promote(early, lambda _: Promotion(promoted=True, reason=""))
        is_early_promoted.set()
    assert compared_numbers == [1, 2]
    assert future.result()[0].promoted == (expected_champion == 3)
    assert registry.get_champion("shop").number == expected_champion


def test_one_of_simultaneous_replacements_succeeds(client):
    champion, *challengers = register_versions(client, 5)
    barrier = Barrier(len(challengers), timeout=TIMEOUT)

    def replace_champion(version):
        barrier.wait()
        return registry.replace_champion(version, expected=champion)

    with ThreadPoolExecutor(len(challengers)) as executor:
        promoted_versions = list(filter(None, executor.map(replace_champion, challengers)))
    assert promoted_versions == [registry.get_champion("shop")]
