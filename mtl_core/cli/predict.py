"""The `mtl predict` command, which streams predictions as CSV."""

import io
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import click

from mtl_core.cli.options import SettingsCommand, add_settings_options, config_option
from mtl_core.errors import MtlError
from mtl_core.runtime.terminal import escape_if_terminal
from mtl_core.settings.loading import load_settings
from mtl_core.settings.serving import PredictSettings
from mtl_core.settings.types import expand_user
from mtl_core.storage.output_files import check_replaceable, open_output_file

_STDOUT_NAMES = ("-", "/dev/stdout")


@click.command(cls=SettingsCommand)
@click.argument("model_uri")
@click.argument("images", metavar="FILE_OR_FOLDER...", nargs=-1, required=True)
@click.option("--out", default="-", metavar="FILE", help="Write the CSV here. By default standard output.")
@config_option
@add_settings_options(PredictSettings)
def predict(model_uri: str, images: tuple[str, ...], out: str, config: str | None, **options: Any) -> None:
    """Label images with a trained model, as CSV.

    Each row has the path, each task's answer with its confidence or interval, whether the image is
    unfamiliar, and an error column. A set of tags is a JSON list. A file that can't be read gets a row that
    says why, and the exit status is 1.
    Directories are searched to any depth. A table of paths, an archive, Parquet with images, or
    s3://bucket/photos works too.
    --out replaces only a file that this command wrote, and that nobody has edited since.

    \b
    Example:
      mtl predict models:/animals@champion photos/ extra.jpg --out answers.csv
    """
    settings = load_settings(PredictSettings, config, options)
    output_file = None if out in _STDOUT_NAMES else expand_user(out)
    if output_file:
        _check_output_file(output_file)

    # Imported here, so that `--help` and usage errors don't wait for NumPy, pandas and MLflow.
    from mtl_core.commands.predict import find_images, iter_predictions
    from mtl_core.data.spreadsheet import write_csv
    from mtl_core.data.staging.stage import lease_stages
    from mtl_core.runtime import progress

    click.get_current_context().with_resource(lease_stages())
    tables = iter_predictions(model_uri, images[0] if len(images) == 1 else images, settings)
    first_table = next(tables)
    header = list(first_table.columns)
    row_count = error_count = 0

    def iter_rows(report_progress: Callable[[int], None]) -> Iterator[Sequence[object]]:
        nonlocal row_count, error_count
        for table in chain([first_table], tables):
            for row in table.itertuples(index=False, name=None):
                row_count += 1
                error_count += bool(row[-1])
                yield [
                    json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else cell for cell in row
                ]
            report_progress(row_count)

    if output_file:
        image_count = sum(
            1 for _ in find_images(images, settings.encoding, settings.root, settings.path_column)
        )
        with (
            _open_output_file(output_file) as stream,
            progress.show_progress_bar("Predicting", image_count) as update,
        ):
            write_csv(stream, header, iter_rows(update))
    else:  # On a terminal, a progress bar would overwrite the rows.
        with _open_stdout() as stream:
            write_csv(stream, header, iter_rows(lambda _: None))
    if error_count:
        raise MtlError(
            f"{error_count:,} of {row_count:,} files can't be read. The last column has the reasons."
        )


def _check_output_file(path: Path) -> None:
    from mtl_core.inference.images import IMAGE_SUFFIXES

    if path.suffix.lower() in IMAGE_SUFFIXES:  # for example, from a shell's expansion of `--out *.jpg`
        raise MtlError(f"--out {path} has an image suffix. Expected a CSV file, such as answers.csv.")
    check_replaceable(path, "predict")


@contextmanager
def _open_output_file(path: Path) -> Iterator[TextIO]:
    with open_output_file(path, "predict") as binary_stream:
        # A file name that isn't valid Unicode is escaped, so that the table stays valid UTF-8.
        stream = io.TextIOWrapper(binary_stream, encoding="utf-8", errors="backslashreplace", newline="")
        yield stream
        stream.detach()  # Flushes without closing `binary_stream`, which its context manager closes.


@contextmanager
def _open_stdout() -> Iterator[TextIO]:
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
        yield escape_if_terminal(sys.stdout)
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # click exits silently on it.
    except OSError as error:
        raise MtlError(
            f"Standard output can't be written: {error.strerror}. Pass --out to write to a file."
        ) from error
