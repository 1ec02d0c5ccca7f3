"""The `slice_by` column of a plan."""

from mtl_core.artifacts.disclosure import validate_slice_disclosure
from mtl_core.data.demo import get_demo_table_path
from mtl_core.data.readers.sources import read_for_training
from mtl_core.data.readers.task_specs import TaskSpec
from mtl_core.data.slices import load_slice_column
from mtl_core.experiment.plan import Plan
from mtl_core.settings.loading import replace_settings
from mtl_core.tasks.slices import SliceColumn


def load_reported_slice_column(plan: Plan) -> SliceColumn | None:
    """Return the values of the test rows, or of the validation rows if there is no test split."""
    if not plan.settings.slice_by:
        return None
    dataset = plan.scored_dataset
    validate_slice_disclosure(plan.settings.slice_by, plan.settings, dataset)
    # The tasks aren't inferred again, since a resumed run may have started with another `slice_by`.
    tasks = plan.settings.tasks or [str(TaskSpec(task.name, task.type_name)) for task in dataset.tasks]
    settings = replace_settings(plan.settings, data=plan.settings.data or get_demo_table_path(), tasks=tasks)
    split = "test" if len(dataset.get_split_rows("test")) else "val"
    return load_slice_column(settings, read_for_training, dataset, split)
