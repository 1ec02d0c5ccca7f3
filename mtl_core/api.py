"""The Python API. A function named after an `mtl` command runs it, and takes its options as keywords.

Each function validates its settings before it imports torch or MLflow, so that a typo fails immediately.
After changing a signature, a docstring or a setting, run `make docs` to update the stub and the reference.
"""

# Annotations stay strings. Otherwise `inspect.signature` would evaluate the names under TYPE_CHECKING.
from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtl_core.errors import MtlError
from mtl_core.runtime.out_of_memory import translate_memory_errors
from mtl_core.settings.commands import (
    AugmentSettings,
    CheckSettings,
    CleanSettings,
    RegisterSettings,
    TrainSettings,
    TuneSettings,
)
from mtl_core.settings.loading import load_settings, reject_empty_strings, validate_settings
from mtl_core.settings.selection import SelectSettings
from mtl_core.settings.serving import (
    CompareSettings,
    EvaluateSettings,
    ExplainSettings,
    ExportSettings,
    PredictSettings,
)
from mtl_core.settings.signatures import TABLE_SETTINGS, add_settings_keywords
from mtl_core.settings.types import SettingsGroup, expand_user, is_in_memory_table

if TYPE_CHECKING:
    import pandas as pd

    from mtl_core.commands.augment import AugmentResult
    from mtl_core.commands.check import CheckResult
    from mtl_core.commands.clean import CleanResult
    from mtl_core.commands.compare import CompareResult
    from mtl_core.commands.evaluate import EvaluateResult
    from mtl_core.commands.explain import ExplainResult
    from mtl_core.commands.export import ExportResult
    from mtl_core.commands.promote import PromoteResult
    from mtl_core.commands.select import SelectResult
    from mtl_core.models.whole_network import WholeNetwork
    from mtl_core.publishing.results import TrainResult, TuneResult


type File = str | Path | None
type Data = (
    Any  # a path, a URL, a pandas DataFrame, or a Hugging Face Dataset or DatasetDict; `data` may be a list
)


@add_settings_keywords(TuneSettings)
def tune(data: Data = None, *, config: File = None, resume: str | None = None, **options: Any) -> TuneResult:
    """Search loss weights, rate and tail start, and register a blend. Without data, use the demo set.

    `config` is a YAML file of settings, which keywords override. `resume` is the run ID of a study to go on
    with or to extend.
    """
    reject_empty_strings({"resume": resume})
    with _prepare_command(TuneSettings, config, options | {"data": data}) as settings:
        from mtl_core.experiment.prefetch import prefetch_during_imports

        with prefetch_during_imports(settings):
            from mtl_core.commands.tune import run_tune

        return run_tune(settings, resume)


@add_settings_keywords(TrainSettings)
def train(
    data: Data = None, *, config: File = None, resume: str | None = None, **options: Any
) -> TrainResult:
    """Train once, and register the model. `config` and `resume` are as for `tune`."""
    reject_empty_strings({"resume": resume})
    with _prepare_command(TrainSettings, config, options | {"data": data}) as settings:
        from mtl_core.experiment.prefetch import prefetch_during_imports

        with prefetch_during_imports(settings):
            from mtl_core.commands.train import run_train

        return run_train(settings, resume)


@add_settings_keywords(EvaluateSettings)
def evaluate(model_uri: str, data: Data = None, *, config: File = None, **options: Any) -> EvaluateResult:
    """Score a model on labelled images."""
    with _prepare_command(EvaluateSettings, config, options | {"data": data}) as settings:
        from mtl_core.commands.evaluate import run_evaluate

        return run_evaluate(model_uri, settings)


@add_settings_keywords(PredictSettings)
def predict(
    model_uri: str, images: Data | Iterable[Data], *, config: File = None, **options: Any
) -> pd.DataFrame:
    """Label images. An unreadable file's row has no labels, and its `error` says why."""
    settings = load_settings(PredictSettings, config, options)
    from mtl_core.commands.predict import run_predict
    from mtl_core.data.staging.stage import lease_stages

    with lease_stages(), translate_memory_errors():
        return run_predict(model_uri, images, settings)


@add_settings_keywords(ExplainSettings)
def explain(
    model_uri: str, images: Data | Iterable[Data], *, config: File = None, **options: Any
) -> ExplainResult:
    """Write a page with each task's heat map for each image, and the nearest training images."""
    with _prepare_command(ExplainSettings, config, options) as settings:
        from mtl_core.commands.explain import run_explain
        from mtl_core.commands.predict import find_images, find_item_rows

        return run_explain(
            model_uri,
            find_images(images, settings.encoding),
            settings,
            lambda schema: find_item_rows(images, schema, settings.encoding),
        )


@add_settings_keywords(ExportSettings)
def export(model_uri: str, *, config: File = None, **options: Any) -> ExportResult:
    """Write a model to the folder `out` as one ONNX file, with its labels and a page on how to call it."""
    with _prepare_command(ExportSettings, config, options) as settings:
        from mtl_core.commands.export import run_export

        return run_export(model_uri, settings)


@add_settings_keywords(CheckSettings)
def check(data: Data = None, *, config: File = None, **options: Any) -> CheckResult:
    """Find unreadable files, copies, leaks and likely wrong labels."""
    with _prepare_command(CheckSettings, config, options | {"data": data}) as settings:
        from mtl_core.commands.check import run_check

        return run_check(settings)


@add_settings_keywords(SelectSettings)
def select(data: Data = None, *, config: File = None, **options: Any) -> SelectResult:
    """Choose the unlabelled images to label next, and write them to `out` as a batch to fill in."""
    with _prepare_command(SelectSettings, config, options | {"data": data}) as settings:
        from mtl_core.commands.select import run_select

        return run_select(settings)


@add_settings_keywords(AugmentSettings)
def augment(data: Data = None, *, config: File = None, **options: Any) -> AugmentResult:
    """Write altered copies of the training images to `out`, and a table of them."""
    with _prepare_command(AugmentSettings, config, options | {"data": data}) as settings:
        from mtl_core.commands.augment import run_augment

        return run_augment(settings)


@add_settings_keywords(RegisterSettings)
def register(run_id: str, **options: Any) -> TrainResult:
    """Make a trial or a training run a version of a model."""
    with _prepare_command(RegisterSettings, None, options) as settings:
        from mtl_core.commands.register import run_register

        return run_register(run_id, settings)


def load_network(model_uri: str, *, backbone_file: File = None) -> WholeNetwork:
    """Load a model as a `torch.nn.Module` from pixels to logits. It needs none of the training data.

    The backbone's weights are loaded as they were for training. `backbone_file` says where they are now.
    """
    reject_empty_strings({"model_uri": model_uri, "backbone_file": backbone_file})
    from mtl_core.exporters import pytorch

    return pytorch.load_network(str(model_uri), backbone_file)


def draw_demo(folder: str | Path, *, count: int = 360, seed: int = 0) -> Path:
    """Draw synthetic animals as `folder/Mammals/rabbits/000.jpg`, to try things on. Returns the folder."""
    reject_empty_strings({"folder": folder})
    from mtl_core.data.demo import write_demo_directories

    return write_demo_directories(expand_user(folder), seed, count)


@add_settings_keywords(CompareSettings)
def compare(
    model_a: str, model_b: str, data: Data = None, *, config: File = None, **options: Any
) -> CompareResult:
    """Score two models on the same labelled images, which neither has seen."""
    with _prepare_command(CompareSettings, config, options | {"data": data}) as settings:
        from mtl_core.commands.compare import run_compare

        return run_compare(str(model_a), str(model_b), settings)


def promote(model_uri: str) -> PromoteResult:
    """Move @champion to a version, newer or older."""
    reject_empty_strings({"model_uri": model_uri})
    from mtl_core.commands.promote import run_promote

    return run_promote(str(model_uri))


@add_settings_keywords(CleanSettings)
def clean(*, yes: bool = False, **options: Any) -> CleanResult:
    """List the store's pruned trials, old versions and half-logged models. With `yes=True`, delete them."""
    settings = load_settings(CleanSettings, None, options)
    if not isinstance(yes, bool):
        raise MtlError(f"yes is {yes!r}; expected True or False.")
    from mtl_core.commands.clean import run_clean

    return run_clean(settings, confirm=lambda _: yes)


@contextmanager
def _prepare_command[S: SettingsGroup](
    settings_class: type[S], config: File, options: dict[str, Any]
) -> Iterator[S]:
    """Yield a command's validated settings, and translate the errors that the block raises.

    Each in-memory table is staged in the cache and replaced by its URL. Staged data is not evicted until the
    block ends.
    """
    sources = {
        key: list(value) if isinstance(value := options.get(key), list | tuple) else [value]
        for key in TABLE_SETTINGS
    }
    tables = {key: items for key, items in sources.items() if any(map(is_in_memory_table, items))}
    settings = load_settings(settings_class, config, options | dict.fromkeys(tables))
    from mtl_core.data.staging.in_memory import stage_in_memory
    from mtl_core.data.staging.labelled import get_staging_options
    from mtl_core.data.staging.origins import replace_staged_paths_in_errors
    from mtl_core.data.staging.stage import lease_stages

    with lease_stages(), replace_staged_paths_in_errors(), translate_memory_errors():
        if tables:
            urls: dict[str, object] = {}
            for key, items in tables.items():
                staged = [
                    stage_in_memory(item, get_staging_options(settings)) if is_in_memory_table(item) else item
                    for item in items
                ]
                urls[key] = staged[0] if len(staged) == 1 else staged
            settings = validate_settings(settings_class, settings.model_dump(exclude_unset=True) | urls)
        yield settings
