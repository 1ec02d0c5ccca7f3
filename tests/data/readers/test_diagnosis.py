import subprocess
import tarfile

import pytest

from mtl_core.commands.predict import find_images
from mtl_core.errors import AmbiguousDataError, MtlError

IDS = [f"scan{index}" for index in range(6)]
LABELS = list("ab") * 3


def write_table(directory, references):
    rows = map(",".join, zip(references, LABELS, strict=True))
    (directory / "t.csv").write_text("\n".join(["id,y", *rows]))
    return directory / "t.csv"


@pytest.mark.parametrize(
    ("endings", "reference_suffix", "expected"),
    [
        ([".dcm"], "", "dcmj2pnm"),
        ([".nii.gz"], "", ".nii.gz"),
        (["_red.png", "_blue.png"], "", "scan0_blue.png, scan0_red.png"),
        ([".png"], ".jpg", "scan0.png"),
    ],
)
def test_unmatched_ids_name_the_files(
    tmp_path, create_files, read_task_cells, endings, reference_suffix, expected
):
    create_files(*(f"files/{name}{ending}" for name in IDS for ending in endings))
    table = write_table(tmp_path, [name + reference_suffix for name in IDS])
    with pytest.raises(MtlError, match=expected):
        read_task_cells(table, root=tmp_path / "files")


@pytest.mark.parametrize("pattern", ["{}", "{}.jpg", "x/{}.jpg"])
def test_image_subdirectory_is_offered_as_root(tmp_path, create_files, read_task_cells, pattern):
    create_files(*(f"photos/x/{name}.jpg" for name in IDS))
    table = write_table(tmp_path, map(pattern.format, IDS))
    with pytest.raises(AmbiguousDataError) as raised:
        read_task_cells(table)
    [root] = raised.value.choices
    assert read_task_cells(table, root=root) == {"y:label": LABELS}


def test_xml_annotations_are_named(tmp_path, create_files, read_task_cells):
    create_files(*(f"images/{name}.jpg" for name in IDS))
    (tmp_path / "annotations.xml").write_text("".join(f'<image name="{name}.jpg"/>' for name in IDS))
    with pytest.raises(MtlError, match=r"annotations\.xml.*ImageNet"):
        read_task_cells(tmp_path)


def test_advice_for_shards_leads_to_their_labels(tmp_path, create_files, read_task_cells):
    create_files(*(f"{name}.jpg" for name in IDS))
    shards = tmp_path / "nested" / "my shards"
    shards.mkdir(parents=True)
    for index, (name, label) in enumerate(zip(IDS, LABELS, strict=True)):
        (tmp_path / f"{name}.cls").write_text(label)
        with tarfile.open(shards / f"part-{index // 3}.tar", "a") as archive:
            for suffix in (".cls", ".jpg"):
                archive.add(tmp_path / f"{name}{suffix}", name + suffix)
    for expected in (r"part-0\.tar.*\.cls", r"scan0\.cls"):
        with pytest.raises(MtlError, match=expected) as raised:
            read_task_cells(shards)
        [command] = [line for line in str(raised.value).splitlines() if line.startswith(("  for", "  (cd"))]
        subprocess.run(["sh", "-c", command], check=True)
    assert sorted(read_task_cells(shards / "sample_labels.csv")["label:label"]) == sorted(LABELS)


def test_find_images_reads_table_rows_in_order(tmp_path, create_files):
    create_files(*(f"photos/{name}.jpg" for name in IDS))
    table = write_table(tmp_path, IDS[::-1])
    paths = list(find_images(table, root=tmp_path / "photos"))
    assert paths == [tmp_path / f"photos/{name}.jpg" for name in IDS[::-1]]
    assert list(find_images([paths[0], table])) == [paths[0], table]
