"""Measure how many cropped, rotated and panned copies of a directory's images are related to their source."""

import tempfile
from pathlib import Path

import click
import numpy as np
from measurement import print_table
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from mtl_core.data.duplicates.detection import find_duplicates
from mtl_core.data.duplicates.inspection import inspect_images
from mtl_core.data.duplicates.stored_fingerprints import read_fingerprints, write_fingerprints
from mtl_core.inference.images import IMAGE_SUFFIXES, open_image

FRAME_COUNT = 10


def crop_randomly(image, rng, min_scale, max_scale):
    scale = rng.uniform(min_scale, max_scale)
    left, top = rng.uniform(0, 1 - scale, 2) * image.size
    return image.resize(image.size, box=(left, top, left + scale * image.width, top + scale * image.height))


def rotate_randomly(image, rng):
    return image.rotate(rng.uniform(5, 25) * rng.choice([-1, 1]), Image.Resampling.BICUBIC)


def shift_randomly(image, rng):
    return image.rotate(0, translate=tuple(rng.uniform(0.05, 0.2, 2) * rng.choice([-1, 1], 2) * image.size))


def augment_randomly(image, rng):
    mirrored = ImageOps.mirror(crop_randomly(rotate_randomly(image, rng), rng, 0.8, 0.95))
    return ImageEnhance.Brightness(mirrored).enhance(rng.uniform(0.8, 1.2))


def render_pan(image, rng, has_occluder):
    """Return the frames of a diagonal pan, with camera roll, sensor noise and optionally a moving disc."""
    frames, color = [], tuple(rng.bytes(3))
    for progress in np.linspace(0, 1, FRAME_COUNT):
        left, top = 0.4 * progress * image.width, 0.4 * progress * image.height
        frame = image.rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC).resize(
            image.size, box=(left, top, left + 0.599 * image.width, top + 0.599 * image.height)
        )
        if has_occluder:
            center = tuple(rng.uniform(0.2, 0.8, 2) * frame.size)
            ImageDraw.Draw(frame).circle(center, min(frame.size) / 8, color)
        pixels = np.asarray(frame) + rng.normal(0, 3, (frame.height, frame.width, 1))
        frames.append(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
    return frames


TRANSFORMS = {
    "Crop 75–90%": lambda image, rng: crop_randomly(image, rng, 0.75, 0.9),
    "Crop 55–65%": lambda image, rng: crop_randomly(image, rng, 0.55, 0.65),
    "Rotation": rotate_randomly,
    "Shift": shift_randomly,
    "Combined": augment_randomly,
}


@click.command(help=__doc__)
@click.argument("directories", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--copies", "copy_count", default=40, help="For each transform.")
@click.option("--pans", "pan_count", default=20, help="With an occluder, and again without.")
def main(directories, copy_count, pan_count):
    rows = []
    for directory in directories:
        paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
        with tempfile.TemporaryDirectory() as output_directory:
            rows.append(
                [str(directory), *measure_recall(paths, Path(output_directory), copy_count, pan_count)]
            )
    print_table(["Data", *TRANSFORMS, "Pans", "Occluded pans", "All copies, keypoints only"], rows)


def measure_recall(paths, output_directory, copy_count, pan_count):
    """Return the counts for one row of the table."""
    rng, new_paths = np.random.default_rng(7), []
    transforms = [transform for transform in TRANSFORMS.values() for _ in range(copy_count)]
    sources = rng.choice(len(paths), len(transforms) + 2 * pan_count, replace=False)
    for index, source in enumerate(sources):
        image = open_image(paths[source], 256)
        image.thumbnail((384, 384))
        is_copy = index < len(transforms)
        has_occluder = index >= len(transforms) + pan_count
        for output in [transforms[index](image, rng)] if is_copy else render_pan(image, rng, has_occluder):
            new_paths.append(output_directory / f"{len(new_paths)}.jpg")
            output.save(new_paths[-1], quality=75)
    originals, outputs = inspect_images(paths), inspect_images(new_paths)
    # A pan's source is left out, because it would connect the frames.
    pan_sources = set(sources[len(transforms) :].tolist())
    sources = sources[: len(transforms)]
    distractors = [outputs[0] if index in pan_sources else image for index, image in enumerate(originals)]
    cluster_ids = find_duplicates([*distractors, *outputs]).near_duplicate_ids
    copy_ids, frame_ids = np.split(cluster_ids[len(paths) :], [len(transforms)])
    is_found = (copy_ids == cluster_ids[sources]).reshape(len(TRANSFORMS), copy_count)
    is_unbroken = np.ptp(frame_ids.reshape(2, pan_count, FRAME_COUNT), axis=2) == 0

    files = {image.digest: (path, ()) for image, path in zip(originals, paths, strict=True)}
    write_fingerprints(output_directory / "keypoints.npz", files, include_thumbnails=False)
    stored = {image.digest: image for image in read_fingerprints(output_directory / "keypoints.npz", files)}
    images = [*(stored.get(image.digest, image) for image in originals), *outputs[: len(transforms)]]
    cluster_ids = find_duplicates(images).near_duplicate_ids
    counts = [
        *is_found.sum(1),
        *is_unbroken.sum(1),
        (cluster_ids[len(paths) :] == cluster_ids[sources]).sum(),
    ]
    return list(map(str, counts))


if __name__ == "__main__":
    main()
