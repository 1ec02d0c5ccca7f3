import pytest

from mtl_core.errors import MtlError
from tests.tuning.conftest import ADAPTIVE_GROUP


@pytest.mark.parametrize("tasks", ["a", "ab", "abcde"])
def test_loss_weights_sum_to_one_and_start_equal(open_study, tasks):
    study = open_study(tasks=tasks)
    first, *others = (study.ask(number, ADAPTIVE_GROUP).overrides for number in range(12))
    assert first == {"lr": 1e-3, "weights": pytest.approx(dict.fromkeys(tasks, 1 / len(tasks)))}
    assert all(sum(overrides["weights"].values()) == pytest.approx(1) for overrides in others)
    assert len({overrides["weights"]["a"] for overrides in others}) == (11 if len(tasks) > 1 else 1)


def test_provided_loss_weights_are_trial_one(open_study):
    study = open_study(weights={"a": 0.01, "b": 0.99})
    assert [study.ask(number, ADAPTIVE_GROUP).overrides["weights"]["a"] for number in range(2)] == [0.5, 0.01]


def test_sampled_values_stay_within_their_dimensions(open_study):
    search = {"batch_size": {"low": 8, "high": 32}, "weighting": ["fixed", "uncertainty"], "lr": [0.5]}
    study = open_study(search=search)
    trials = [study.ask(number, ADAPTIVE_GROUP).overrides for number in range(12)]
    assert all(type(trial["batch_size"]) is int and 8 <= trial["batch_size"] <= 32 for trial in trials)
    assert {trial["lr"] for trial in trials} == {0.5}
    assert {trial["weights"]["a"] for trial in trials if trial["weighting"] == "uncertainty"} == {0.5}


@pytest.mark.parametrize(
    ("search", "pattern"),
    [
        ({"batchsize": [8]}, "batch_size"),
        ({"optimizer": ["lion"]}, "lion"),
        ({"momentum": {"low": 0, "high": 2}}, "2"),
        ({"tail_start": [1, 2]}, "tail_start.*neck"),
    ],
)
def test_invalid_dimension_is_rejected(open_study, search, pattern):
    with pytest.raises(MtlError, match=pattern):
        open_study(search=search)


@pytest.mark.parametrize(
    ("study_size", "expected_sizes"), [(224, {96, 224, 448}), (96, {96, 256, 448}), (512, {96, 256, 448})]
)
def test_image_size_range_yields_three_sizes(open_study, study_size, expected_sizes):
    study = open_study(image_size=study_size, search={"image_size": {"low": 96, "high": 448}})
    sizes = [study.ask(number, ADAPTIVE_GROUP).overrides["image_size"] for number in range(25)]
    assert (sizes[0], set(sizes)) == (min(study_size, 448), expected_sizes)
