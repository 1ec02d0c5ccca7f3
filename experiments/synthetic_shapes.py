"""A synthetic dataset of any size: colored shapes on noise, at 128 px."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

COLORS = ("red", "green", "blue", "yellow")
SHAPES = ("ellipse", "rectangle")
CSV_HEADER = "path,colour,shape"


def write_images(directory, image_count):
    """Write JPEGs, 1,000 to a subdirectory, and return a CSV line for each."""
    rng = np.random.default_rng(0)
    lines = []
    for index in range(image_count):
        noise = Image.fromarray(rng.integers(0, 256, (12, 12, 3), dtype=np.uint8))
        image = noise.resize((128, 128), Image.Resampling.BILINEAR)
        x, y = rng.integers(10, 60, 2)
        color, shape = COLORS[index % 4], SHAPES[index // 4 % 2]
        getattr(ImageDraw.Draw(image), shape)((x, y, x + 55, y + 55), color)
        path = Path(str(index // 1000), f"{index}.jpg")
        (directory / path.parent).mkdir(exist_ok=True)
        image.save(directory / path)
        lines.append(f"{path.as_posix()},{color},{shape}")
    return lines


def write_shapes_dataset(directory, image_count):
    """Write the images and their `table.csv`, and return the table."""
    directory.mkdir(exist_ok=True)
    (directory / "table.csv").write_text("\n".join([CSV_HEADER, *write_images(directory, image_count)]))
    return pd.read_csv(directory / "table.csv")
