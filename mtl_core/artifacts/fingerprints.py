"""The fingerprints of a run's images, which identify their copies and frames after the files are gone."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mtl_core.data.dataset import Dataset
from mtl_core.data.duplicates.inspection import load_cached_inspections
from mtl_core.data.duplicates.missing_files import index_files_by_digest
from mtl_core.data.duplicates.stored_fingerprints import write_fingerprints
from mtl_core.data.splits.subject_pseudonyms import load_subject_key
from mtl_core.errors import MtlError
from mtl_core.runtime.temporary_directory import create_temporary_directory
from mtl_core.tracking.runs import Run

FINGERPRINTS_FILE, ENCRYPTED_FINGERPRINTS_FILE = "fingerprints.npz", "fingerprints.npz.aes"
_FINGERPRINTS_TAG = "mtl.fingerprints"


def write_run_fingerprints(run: Run, dataset: Dataset, *, include_thumbnails: bool) -> None:
    """Store the fingerprint of each of the dataset's images in the run's artifacts.

    A blurred image can be recovered even from keypoints, so without thumbnails the file is encrypted.
    """
    with create_temporary_directory() as directory:
        path = directory / FINGERPRINTS_FILE
        write_fingerprints(path, index_files_by_digest(dataset), include_thumbnails=include_thumbnails)
        content = path.read_bytes()
    name = FINGERPRINTS_FILE if include_thumbnails else ENCRYPTED_FINGERPRINTS_FILE
    run.write_artifact(name, content if include_thumbnails else load_subject_key().encrypt(content))
    run.log(tags={_FINGERPRINTS_TAG: name})


def find_uncached_digests(digests: Collection[str]) -> set[str]:
    """Return those of `digests` whose fingerprint isn't in this machine's cache."""
    return set(digests).difference(image.digest for image in load_cached_inspections(digests))


@contextmanager
def download_fingerprints(runs: Iterable[Run]) -> Iterator[list[Path]]:
    """Download the fingerprint files of those `runs` that have one. Runs before format 3 have none."""
    with ExitStack() as stack:
        paths = []
        for run in runs:
            with suppress(MtlError):  # Callers report the images that they couldn't compare.
                if (name := run.tags.get(_FINGERPRINTS_TAG)) == FINGERPRINTS_FILE:
                    paths.append(stack.enter_context(run.download_artifact(name)))
                elif name == ENCRYPTED_FINGERPRINTS_FILE:
                    path = stack.enter_context(create_temporary_directory()) / FINGERPRINTS_FILE
                    with run.download_artifact(name) as file:
                        path.write_bytes(load_subject_key().decrypt(file.read_bytes()))
                    paths.append(path)
        yield paths
