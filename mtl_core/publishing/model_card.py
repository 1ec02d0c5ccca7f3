"""A model's card, in Markdown: its data, splits, scores, slices and limits.

It ships in the model, so it has no path, file name, subject id or value of a slice. Users' text is in code
blocks, where it can't be parsed as Markdown.
"""

import textwrap
from collections.abc import Sequence

import numpy as np

from mtl_core.data.dataset import SPLIT_DISPLAY_NAMES, SPLITS
from mtl_core.experiment.plan import Plan
from mtl_core.exporters.ensemble import ExportedModel
from mtl_core.reports.slices import build_slice_tables
from mtl_core.reports.tables import format_score_tables, format_table
from mtl_core.runtime.formatting import format_count, format_list, format_percent
from mtl_core.tasks.slices import Slices
from mtl_core.tracking.command_runs import RUN_TYPE_TAG
from mtl_core.tuning.trial_result import TRIAL_NUMBER_TAG
from mtl_core.version import VERSION

MODEL_CARD_FILE = "model_card.md"

_GENERAL_LIMITS = (
    "The scores hold for images that are collected as these were. Evaluate again for another site, camera or "
    "period.",
    "Every image gets a prediction. `unfamiliar` marks some, but not all, out-of-distribution images.",
)


def build_model_card(plan: Plan, model: ExportedModel, slices: Slices | None, caveats: Sequence[str]) -> str:
    """Build the card. The registry's list shows only its start, so the score and the origin come first."""
    scored, trunk = model.scored, model.fitted.configs[0].trunk
    split = SPLIT_DISPLAY_NAMES[scored.reported_split]
    score = format_percent(scored.compute_mean_score(plan.config.importance))
    network = f"{trunk.backbone} at depth {trunk.depth}, {'x'.join(map(str, trunk.image_size))} pixels"
    blocks = [
        f"{score} {split}, {_describe_origin(model)}. The score is the mean over the tasks.",
        _format_code([network, f"run {model.fitted.run.id}, mtl-core {VERSION}"]),
        f"#### Scores on the {split} split",
        _format_code(format_score_tables(scored.scores.test or scored.scores.val)),
        "#### Limits",
        "\n".join(f"- {limit}" for limit in (*_list_limits(plan, model), *caveats, *_GENERAL_LIMITS)),
        "#### Slices",
        *_describe_slices(slices),
        "#### Data and splits",
        _format_code(_describe_data(plan)),
    ]
    return "\n\n".join(blocks) + "\n"


def _describe_origin(model: ExportedModel) -> str:
    tags = model.fitted.run.tags
    if TRIAL_NUMBER_TAG in tags:
        return f"trial {tags[TRIAL_NUMBER_TAG]}"
    if tags.get(RUN_TYPE_TAG) == "train":
        return f"train run {model.fitted.run.id[:6]}"
    trial_count = len({member.source.run.id for member in model.fitted.members})
    return f"ensemble of {format_count(trial_count, 'trial')}"


def _describe_data(plan: Plan) -> list[str]:
    dataset = plan.dataset
    table = [["split", "images", "groups"]]
    for split in SPLITS:
        groups = dataset.groups[dataset.get_split_rows(split)]
        table.append([SPLIT_DISPLAY_NAMES[split], f"{len(groups):,}", f"{len(np.unique(groups)):,}"])
    return [
        f"dataset digest {dataset.digest}, split seed {dataset.split_seed}",
        f"grouped by {format_list(dataset.grouped_by) or 'duplicates only'}",
        *(
            [f"reads the columns {format_list(columns, 50)}"]
            if (columns := dataset.items.schema.required_columns)
            else []
        ),
        *format_table(table),
        *(
            f"{task.name} ({task.type_name}){': ' if task.labels else ''}{format_list(task.labels)}"
            for task in dataset.tasks
        ),
    ]


def _describe_slices(slices: Slices | None) -> list[str]:
    if slices is None:
        return ["None were scored. `mtl evaluate --slice-by COLUMN` scores each value of a column."]
    lines = []
    for task_name, (header, *rows) in build_slice_tables(slices).items():
        rows.sort(key=lambda row: next(iter(slices.scores[row[0]][task_name].to_metrics().values())))
        table = [["slice", *header[1:]], ["lowest", *rows[0][1:]], ["highest", *rows[-1][1:]]]
        lines += [
            f"{task_name}, in {format_count(len(rows), 'slice')} by {slices.column}:",
            *format_table(table),
        ]
    return [_format_code(lines), "The run's report names every slice."]


def _list_limits(plan: Plan, model: ExportedModel) -> list[str]:
    limits = []
    if plan.is_synthetic:
        limits.append("The data is a synthetic demo set.")
    if not model.scored.scores.test:
        limits.append("With no test split, the scores come from the split that selected the model.")
    rows = plan.scored_dataset.get_split_rows(model.scored.reported_split)
    if related_count := int(np.isin(rows, plan.dataset.train_related_rows).sum()):
        limits.append(
            f"{related_count:,} of the {len(rows):,} scored images have a subject or a near-duplicate in "
            "training, which can inflate the scores."
        )
    return limits


def _format_code(lines: Sequence[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
