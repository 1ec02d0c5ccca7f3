"""The commands. Each passes its options to the API function of the same name, and prints the result."""

import dataclasses
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import click

from mtl_core import api
from mtl_core.cli.options import (
    SettingsCommand,
    add_settings_options,
    config_option,
    json_option,
    resume_option,
)
from mtl_core.cli.prompts import confirm_deletion
from mtl_core.errors import MtlError
from mtl_core.runtime.result import Result
from mtl_core.runtime.terminal import escape_control_characters
from mtl_core.settings.commands import (
    AugmentSettings,
    CheckSettings,
    CleanSettings,
    RegisterSettings,
    TrainSettings,
    TuneSettings,
)
from mtl_core.settings.loading import load_settings
from mtl_core.settings.selection import SelectSettings
from mtl_core.settings.serving import CompareSettings, EvaluateSettings, ExplainSettings, ExportSettings


@click.command(cls=SettingsCommand)
@config_option
@resume_option
@json_option
@add_settings_options(TuneSettings)
def tune(as_json: bool, **options: Any) -> None:
    """Search loss weights, rate and tail start, and register a blend of the trials.

    Without --data, it runs on a synthetic demo set.

    \b
    Example:
      mtl tune --data train.csv --val val.csv --name animals
    """
    _configure_allocator()
    _run_and_print(lambda: api.tune(**options), as_json)


@click.command(cls=SettingsCommand)
@config_option
@resume_option
@json_option
@add_settings_options(TrainSettings)
def train(as_json: bool, **options: Any) -> None:
    """Train once with your own settings, and register the model.

    \b
    Example:
      mtl train --data train.csv --weights classes=0.1,species=0.9 --lr 0.001
    """
    _configure_allocator()
    _run_and_print(lambda: api.train(**options), as_json)


@click.command(cls=SettingsCommand)
@click.argument("model_uri")
@config_option
@json_option
@add_settings_options(EvaluateSettings)
def evaluate(model_uri: str, as_json: bool, **options: Any) -> None:
    """Score a model on labelled images.

    \b
    Example:
      mtl evaluate models:/animals@champion --data test.csv
    """
    _run_and_print(lambda: api.evaluate(model_uri, **options), as_json)


@click.command(cls=SettingsCommand)
@click.argument("model_uri")
@click.argument("images", metavar="FILE_OR_FOLDER...", nargs=-1, required=True)
@config_option
@json_option
@add_settings_options(ExplainSettings)
def explain(model_uri: str, images: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Show why a model gave its answers: heat maps, and the nearest training images.

    It writes one page that needs no other file. A file that can't be read is listed with the reason, and
    the exit status is 1.

    \b
    Example:
      mtl explain models:/animals@champion a.jpg b.jpg --out why.html
    """
    result = _run_and_print(lambda: api.explain(model_uri, images, **options), as_json)
    if unreadable_count := sum(1 for image in result.images if image.error):
        raise MtlError(
            f"{unreadable_count:,} of {len(result.images):,} files can't be read. The page says why."
        )


@click.command(cls=SettingsCommand)
@click.argument("model_uri")
@config_option
@json_option
@add_settings_options(ExportSettings)
def export(model_uri: str, as_json: bool, **options: Any) -> None:
    """Write a model as one ONNX file, with its labels and a page on how to call it.

    \b
    Example:
      mtl export models:/animals@champion --out animals-onnx
    """
    _run_and_print(lambda: api.export(model_uri, **options), as_json)


@click.command(cls=SettingsCommand)
@config_option
@json_option
@add_settings_options(CheckSettings)
def check(as_json: bool, **options: Any) -> None:
    """Find unreadable files, copies, leaks and likely wrong labels.

    \b
    Example:
      mtl check --data train.csv --val val.csv
    """
    _run_and_print(lambda: api.check(**options), as_json)


@click.command(cls=SettingsCommand)
@config_option
@json_option
@add_settings_options(SelectSettings)
def select(as_json: bool, **options: Any) -> None:
    """Choose the unlabelled images to label next, and write them as a batch to fill in.

    Pass each filled-in batch as another --data. Several small rounds gain more than one large one.

    \b
    Example:
      mtl select --data labels.csv --pool photos --count 20 --out batch.csv
    """
    _run_and_print(lambda: api.select(**options), as_json)


@click.command(cls=SettingsCommand)
@config_option
@json_option
@add_settings_options(AugmentSettings)
def augment(as_json: bool, **options: Any) -> None:
    """Write altered copies of the training images, and their table.

    \b
    Example:
      mtl augment --data train.csv --out augmented --times 3
    """
    _run_and_print(lambda: api.augment(**options), as_json)


@click.command(cls=SettingsCommand)
@click.argument("run_id")
@json_option
@add_settings_options(RegisterSettings)
def register(run_id: str, as_json: bool, **options: Any) -> None:
    """Make any trial, blend or training run a version of a model.

    \b
    Example:
      mtl register 5f1c9e0a7b2d4c6e8f3a1b5d7c9e2f40 --alias staging
    """
    _run_and_print(lambda: api.register(run_id, **options), as_json)


@click.command(cls=SettingsCommand)
@click.argument("model_a")
@click.argument("model_b")
@config_option
@json_option
@add_settings_options(CompareSettings)
def compare(model_a: str, model_b: str, as_json: bool, **options: Any) -> None:
    """Score two models on the same images, which neither has seen.

    \b
    Example:
      mtl compare models:/shop@champion models:/shop@challenger --data labels.csv
    """
    _run_and_print(lambda: api.compare(model_a, model_b, **options), as_json)


@click.command(cls=SettingsCommand)
@click.argument("model_uri")
@json_option
def promote(model_uri: str, as_json: bool) -> None:
    """Move @champion to a version, newer or older. It needs no data.

    \b
    Example:
      mtl promote models:/shop/1
    """
    _run_and_print(lambda: api.promote(model_uri), as_json)


@click.command(cls=SettingsCommand)
@click.option("--yes", is_flag=True, help="Delete without asking.")
@json_option
@add_settings_options(CleanSettings)
def clean(yes: bool, as_json: bool, **options: Any) -> None:
    """List the store's pruned trials, old versions and half-logged models, and ask to delete them.

    A version with an alias is kept, and so is the previous champion.

    \b
    Example:
      mtl clean --keep 5
    """
    settings = load_settings(CleanSettings, None, options)
    from mtl_core.commands.clean import run_clean

    _run_and_print(lambda: run_clean(settings, lambda listing: yes or confirm_deletion(listing)), as_json)


@click.command(cls=SettingsCommand)
@click.option("--clear", is_flag=True, help="Remove all that no running command uses.")
@json_option
def cache(clear: bool, as_json: bool) -> None:
    """Show the cache of features, fingerprints and fetched or unpacked data, or clear it.

    \b
    Example:
      mtl cache --clear
    """
    from mtl_core.storage import cache

    if clear:
        cache.clear()
    _run_and_print(cache.get_usage, as_json)


def _configure_allocator() -> None:
    from mtl_core.runtime.processes import (
        raise_malloc_thresholds,  # psutil would slow down every command's start.
    )

    raise_malloc_thresholds()


def _run_and_print[R: Result](command: Callable[[], R], as_json: bool) -> R:
    """Run `command` and print its result. Anything else that it prints goes to standard error."""
    with redirect_stdout(sys.stderr):
        result = command()
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(result), indent=2, default=str))
    else:
        click.echo(escape_control_characters("\n".join(result.format_summary())))
    return result
