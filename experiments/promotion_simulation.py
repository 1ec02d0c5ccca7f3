"""Simulate the promotion rule on test splits of models whose true accuracy is known.

    python experiments/promotion_simulation.py

Each row of the table is a test size, a task count and a disagreement rate: the fraction of predictions that
only one of two equally accurate models gets right. The champion's true accuracy is 80%.
"""

import itertools

import click
import numpy as np
from measurement import print_table

from mtl_core.evaluation.promotion_rule import collect_evidence, decide_promotion
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Task
from mtl_core.tasks.comparison import align_outputs_with_cells

ACCURACY = 0.8
RETRAIN_COUNT = 20
TRAINING_ROWS_PER_TEST_ROW = 85 / 15


@click.command(help=__doc__)
@click.option("--sizes", default="15,45,150,1000", show_default=True, help="Test images.")
@click.option("--tasks", default="1,3", show_default=True, help="Task counts.")
@click.option("--disagreements", default="0.05,0.2", show_default=True)
@click.option("--repeats", "repeat_count", default=300, show_default=True)
@click.option("--gain", default=0.07, show_default=True, help="The true gain from three times the data.")
def main(sizes, tasks, disagreements, repeat_count, gain):
    rows = []
    for row_count, task_count, disagreement in itertools.product(
        map(int, sizes.split(",")), map(int, tasks.split(",")), map(float, disagreements.split(","))
    ):
        rng, shape = np.random.default_rng([row_count, task_count]), (row_count, task_count)
        # The margin is largest once the data has doubled, so that is the worst case.
        worse = [simulate_challenger(rng, shape, disagreement, -0.05, 1.0) for _ in range(repeat_count)]
        errors = [simulate_retrains(rng, shape, disagreement) for _ in range(repeat_count)]
        tripled = [simulate_challenger(rng, shape, disagreement, gain, 2 / 3) for _ in range(repeat_count)]
        bias = f"{100 * np.mean(errors):+.2f} ± {100 * np.std(errors) / repeat_count**0.5:.2f}"
        rows.append([*shape, f"{disagreement:.0%}", f"{np.mean(worse):.1%}", bias, f"{np.mean(tripled):.1%}"])
    header = ["Test images", "Tasks", "Disagreement", "5 points worse: promoted"]
    print_table([*header, f"{RETRAIN_COUNT} retrains: bias in points", "3x the data: promoted"], rows)


def draw_correctness(rng, difficulty, disagreement, accuracy):
    """Draw a model's (rows, tasks) mask of correct predictions. `difficulty` is uniform, and shared."""
    shared_probability = np.sqrt(1 - disagreement / (2 * ACCURACY * (1 - ACCURACY)))
    is_shared = rng.random(difficulty.shape) < shared_probability
    return np.where(is_shared, difficulty, rng.random(difficulty.shape)) < accuracy


def is_promoted(champion, challenger, **options):
    tasks = tuple(Task(f"task {index}", ("wrong", "correct")) for index in range(champion.shape[1]))
    cells = {task.name: ["correct"] * len(champion) for task in tasks}
    outputs = (
        align_outputs_with_cells(Decoder(tasks), np.eye(2)[mask.astype(int)].reshape(len(mask), -1), cells)
        for mask in (champion, challenger)
    )
    return decide_promotion(collect_evidence(*outputs, np.arange(len(champion))), **options)[0]


def simulate_challenger(rng, shape, disagreement, gain, changed_fraction):
    difficulty = rng.random(shape)
    champion = draw_correctness(rng, difficulty, disagreement, ACCURACY)
    challenger = draw_correctness(rng, difficulty, disagreement, ACCURACY + gain)
    return is_promoted(champion, challenger, changed_fraction=changed_fraction)


def simulate_retrains(rng, shape, disagreement):
    """Return the last champion's test score minus the first's, which is an unbiased estimate of the truth."""
    difficulty, champion_index = rng.random(shape), 0
    models = [draw_correctness(rng, difficulty, disagreement, ACCURACY) for _ in range(RETRAIN_COUNT + 1)]
    for index, challenger in enumerate(models[1:], 1):
        attempt_count = index - champion_index  # Each version adds one row.
        changed_fraction = attempt_count / (shape[0] * TRAINING_ROWS_PER_TEST_ROW + index)
        # With a margin this near 0, a gain under one standard error can't pass, so its bootstrap is skipped.
        differences = challenger.mean(axis=1) - models[champion_index].mean(axis=1)
        if differences.mean() >= differences.std() / shape[0] ** 0.5 and is_promoted(
            models[champion_index], challenger, changed_fraction=changed_fraction, attempt_count=attempt_count
        ):
            champion_index = index
    return models[champion_index].mean() - models[0].mean()


if __name__ == "__main__":
    main()
