import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mtl_core.data.dataset import Dataset
from mtl_core.data.image_ref import ImageRef
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Task
from mtl_core.reports.schema import BlendMember, Report, Stage, StudySummary, TrialSummary
from mtl_core.statistics.effects import TrialMeasurements
from mtl_core.statistics.intervals import Gain
from mtl_core.tasks import get_task_type_by_name
from mtl_core.tasks.scoring import align_outputs, calibrate_decoder, score_tasks

STRESS_ROW_COUNT = 480


def make_image_ref(path) -> ImageRef:
    return ImageRef(str(path), hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else "")


@pytest.fixture
def make_dataset(tmp_path):
    def make(tasks: list[Task], targets, split="train", groups=None, stem="image") -> Dataset:
        """Only the first three rows' files exist. Target -1 is missing, and `len(task.labels)` is unseen."""
        paths = tuple(tmp_path / f"{stem}{row}.png" for row in range(len(targets)))
        for path, size in zip(paths, [(40, 30), (1, 900), (300, 500)], strict=False):
            if "<" not in stem:  # Windows forbids it in file names.
                Image.new("RGB", size, "red").save(path)
        return Dataset(
            name="set",
            tasks=tuple(tasks),
            images=tuple(map(make_image_ref, paths)),
            cells=tuple(
                tuple((*task.labels, "new", "")[target] for target in column)
                for task, column in zip(tasks, np.transpose(targets), strict=True)
            ),
            splits=np.full(len(targets), split),
            groups=np.arange(len(targets)) if groups is None else groups,
        )

    return make


@pytest.fixture(scope="session")
def stress_report(tmp_path_factory) -> Report:
    """An ensemble study with every task type, 80 classes, and names that are long, similar or markup."""
    rng = np.random.default_rng(0)
    dataset = build_stress_dataset(tmp_path_factory.mktemp("stress"), rng)
    decoder = Decoder(dataset.tasks)
    logits = dict(zip(("val", "test"), np.split(simulate_logits(dataset, decoder, rng), 2), strict=True))
    trials = simulate_trials([task.name for task in dataset.tasks], rng)
    ranked = sorted(trials, key=lambda trial: -trial.score)
    gain = Gain(0.02, (0.01, 0.03), False, 30, 10)
    test_outputs = align_outputs(decoder, logits["test"], dataset.get_split_targets("test"))
    ensemble_weights = {task.name: 0.5 for task in dataset.tasks}
    task_scores = trials[0].task_scores
    study = StudySummary(
        trials=[replace(trial, rank=ranked.index(trial) + 1) for trial in trials],
        best_trial_number=ranked[0].number,
        objective_name="score",
        gain_metric="score",
        baseline=score_tasks(test_outputs, np.arange(STRESS_ROW_COUNT)),
        gain=gain,
        stages=[
            Stage(
                name="trial 0", step="baseline", score=0.8, task_scores=task_scores, gain=None, step_gain=None
            ),
            Stage(
                name="ensemble",
                step="ensemble",
                score=0.82,
                task_scores=task_scores,
                gain=gain,
                step_gain=gain,
            ),
        ],
        measurements=build_measurements(trials),
        members=[
            BlendMember(trial=trial.number, run_id="", tail_start=4, shares=ensemble_weights, tails=2)
            for trial in (ranked[0], ranked[11])
        ],
    )
    return Report(
        title="a_title_without_a_space_" * 4,
        dataset=dataset,
        decoder=calibrate_decoder(decoder, logits["val"], dataset.get_split_targets("val")),
        logits=logits,
        study=study,
        history=simulate_history(dataset.tasks),
        best_epoch=9,
        run_id="0123456789abcdef" * 2,
        model_uri="models:/stress/3",
    )


def build_stress_dataset(directory, rng) -> Dataset:
    row_count = STRESS_ROW_COUNT
    products = [f"Organic-Farmhouse-Yoghurt-{number}-percent-one-litre-carton" for number in range(80)]
    edge_cases = ["W" * 120, "猫" * 40, "<script>alert(1)</script>", "قطة صغيرة", "a\nb", "{{ 7 * 7 }}"]
    columns = {
        ("product", "label"): [products[row % 80] for row in range(row_count)],
        ("inspection_result_of_the_left_side_as_seen_from_above", "label"): rng.choice(edge_cases, row_count),
        ("inspection_result_of_the_right_side_as_seen_from_above", "label"): rng.choice(
            ["0", "1"], row_count
        ),
        ("tags", "set"): [
            json.dumps(sorted(rng.choice(edge_cases + products[:6], 2, False))) for _ in range(row_count)
        ],
        ("price", "number"): rng.lognormal(13, 1, row_count).round(2),
    }
    cells = tuple(tuple(map(str, column)) for column in columns.values())
    image_path = directory / f"{'0123456789abcdef' * 4}.png"
    Image.new("RGB", (90, 60), "teal").save(image_path)
    return Dataset(
        name="stress",
        tasks=tuple(
            get_task_type_by_name(type_name).create_task(name, column)
            for (name, type_name), column in zip(columns, cells, strict=True)
        ),
        images=(make_image_ref(image_path),) * row_count,
        cells=cells,
        splits=np.repeat(["val", "test"], row_count // 2),
        groups=np.arange(row_count),
        notes=(f"A note on /{'directory/' * 21}",),
    )


def simulate_logits(dataset: Dataset, decoder: Decoder, rng):
    """Return the encoded targets plus Gaussian noise."""
    outputs = []
    for task, targets, width in zip(dataset.tasks, dataset.targets, decoder.output_widths, strict=True):
        signal = (
            get_task_type_by_name(task.type_name)
            .encode_targets(task, targets.values)
            .reshape(STRESS_ROW_COUNT, -1)
        )
        noise_std = 0.3
        if task.type_name == "label":
            signal, noise_std = 3.5 * np.eye(width)[signal[:, 0]], 1
        outputs.append(signal + rng.normal(0, noise_std, (STRESS_ROW_COUNT, width)))
    return np.hstack(outputs)


def simulate_trials(task_names, rng) -> list[TrialSummary]:
    """Return 24 complete and 6 pruned trials, in which `tail_start` trades `product` against `price`."""
    trials = []
    for number in range(30):
        weights = rng.dirichlet([5] * len(task_names)).tolist()
        tail_start, is_pruned = (10, 4, 6, 8)[number % 4], number >= 24
        scores = dict(zip(task_names, (0.8 + rng.normal(0, 0.01, len(task_names))).tolist(), strict=True))
        scores["product"] -= 0.04 * (tail_start - 7)
        scores["price"] += 0.02 * (tail_start - 7)
        params = {f"weight.{name}": weight for name, weight in zip(task_names, weights, strict=True)}
        trials.append(
            TrialSummary(
                number=number,
                state="pruned" if is_pruned else "complete",
                params=params | {"lr": 10 ** rng.uniform(-4, -2), "tail_start": tail_start},
                score=float(np.mean(list(scores.values()))) - 0.1 * is_pruned,
                task_scores=scores,
            )
        )
    return trials


def build_measurements(trials, repeat_count=1) -> TrialMeasurements:
    """Measure the complete trials without sampling error. The loss is one minus the score."""
    trials = [trial for trial in trials if trial.is_complete]
    scores = np.array([list(trial.task_scores.values()) for trial in trials])
    task_count = scores.shape[1]
    return TrialMeasurements(
        numbers=[trial.number for trial in trials],
        params=[trial.params for trial in trials],
        repeats=[trial.number % repeat_count for trial in trials],
        task_names=list(trials[0].task_scores),
        score_names=["accuracy"] * task_count,
        importance=np.ones(task_count),
        sample_sizes=np.full(task_count, 1000),
        values=np.stack([scores, 1 - scores], axis=-1),
        deviations=np.zeros((20, *scores.shape, 2)),
    )


@pytest.fixture
def make_sweep(make_dataset):
    def make(task_names=("a", "b"), slopes=(0.1, -0.1), weights=(0.1, 0.3, 0.5, 0.7, 0.9)) -> Report:
        """Build a grid over the first task's weight, on three seeds that score 1 point apart."""
        first, second = task_names
        trials = [
            TrialSummary(
                number=number,
                rank=number + 1,
                state="complete",
                params={f"weight.{first}": weight, f"weight.{second}": 1 - weight, "lr": 1e-3},
                score=0.8,
                task_scores={
                    name: 0.8 + slope * (weight - 0.5) + 0.01 * (number % 3 - 1)
                    for name, slope in zip(task_names, slopes, strict=True)
                },
            )
            for number, weight in enumerate(np.repeat(weights, 3).tolist())
        ]
        tasks = tuple(Task(name, ("x", "y")) for name in task_names)
        return Report(
            title="sweep",
            dataset=make_dataset(tasks, [[0, 0], [1, 1]], "test"),
            decoder=Decoder(tasks),
            logits={"test": np.eye(2, 4)},
            study=StudySummary(
                trials=trials, best_trial_number=1, measurements=build_measurements(trials, 3)
            ),
        )

    return make


def simulate_history(tasks: tuple[Task, ...]):
    keys = ["loss", *(f"loss/{task.name}" for task in tasks)]
    keys += [f"{get_task_type_by_name(task.type_name).headline_metric[0]}/{task.name}" for task in tasks]
    return [
        {f"train_{key}": 0.9 / epoch for key in keys}
        | {f"val_{key}": 0.5 / epoch + 0.2 for key in [*keys, "score"]}
        for epoch in range(1, 13)
    ]
