"""Converting one labelled image set to each storage format that users have."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.parquet


def read_frame(table_file):
    return pd.read_csv(table_file, dtype=str)


def read_frame_with_image_bytes(table_file):
    """Read the rows with embedded images, shuffled and without paths, so only content can order them."""
    frame = read_frame(table_file).sample(frac=1, random_state=0)
    images = [(table_file.parent / path).read_bytes() for path in frame.pop("path")]
    return frame.assign(image=images)


def write_parquet(frame, file, features=None):
    """Write a Parquet file. `features` is the column metadata of a Hugging Face dataset."""
    table = pyarrow.Table.from_pandas(frame, preserve_index=False)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else {}
    file.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), file)
    return file


def archive_directory(directory, base_name, archive_format="zip"):
    return Path(shutil.make_archive(base_name, archive_format, directory.parent, directory.name))


def upload_directory(filesystem, directory, url):
    files = [path for path in directory.rglob("*") if path.is_file()]
    filesystem.pipe({f"{url}/{path.relative_to(directory).as_posix()}": path.read_bytes() for path in files})
