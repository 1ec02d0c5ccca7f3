import cv2
import mlflow
import numpy as np
import pytest
from PIL import Image

import mtl_core
from mtl_core.data.loading import load_dataset, load_evaluation_dataset
from mtl_core.errors import MtlError
from mtl_core.features.view import ImageView
from mtl_core.inference.intensity import EIGHT_BIT
from mtl_core.settings.data import DataSettings


def convert_to_16_bit(table, low=7900, span=100, color=False, pattern="*"):
    """Rewrite the table's images that match `pattern`, with values in [low, low + span]."""
    for path in table.parent.glob(f"images/{pattern}.png"):
        pixels = cv2.imread(str(path), cv2.IMREAD_COLOR if color else cv2.IMREAD_GRAYSCALE)
        cv2.imwrite(str(path), (low + span / 255 * pixels).astype(np.uint16))
    return table


def load_dataset_pixels(dataset):
    return np.array(
        [ImageView(image, intensity=dataset.intensity).load_pixels(16) for image in dataset.images]
    )


def test_low_contrast_images_are_neither_blank_nor_duplicates(writable_shapes):
    dataset = load_dataset(DataSettings(data=convert_to_16_bit(writable_shapes, low=100)))
    assert len(set(dataset.groups)) == 90
    assert not any("all black" in note for note in dataset.notes)
    assert np.ptp(load_dataset_pixels(dataset), axis=(1, 2, 3)).min() > 100


def test_range_is_fitted_on_training_images_only(writable_shapes):
    for held_out_pattern in ("01[89]", "02?"):
        convert_to_16_bit(writable_shapes, span=130, pattern=held_out_pattern)
    for path in writable_shapes.parent.glob("images/*.png"):
        if Image.open(path).mode == "RGB":
            convert_to_16_bit(writable_shapes, pattern=path.stem)
    assert 7970 < load_dataset(DataSettings(data=writable_shapes)).intensity.fitted_range.white < 7985


def test_image_of_other_bit_depth_is_rejected_or_skipped(writable_shapes):
    convert_to_16_bit(writable_shapes, pattern="024")
    with pytest.raises(MtlError, match=r"024\.png: .*79.*8.bit.*\n.*--skip-unreadable"):
        load_dataset(DataSettings(data=writable_shapes))
    dataset = load_dataset(DataSettings(data=writable_shapes, skip_unreadable=True))
    assert len(dataset.images) == 89
    assert dataset.intensity == EIGHT_BIT


def test_scoring_rejects_other_bit_depth(shapes, writable_shapes):
    training_data = load_dataset(DataSettings(data=convert_to_16_bit(writable_shapes)))
    with pytest.raises(MtlError, match=r"(?s)8.bit.*depth"):
        load_evaluation_dataset(
            DataSettings(data=shapes), training_data.tasks, intensity=training_data.intensity
        )


@pytest.mark.parametrize("color", [False, True])
def test_augmented_images_keep_scale_of_source(writable_shapes, tmp_path, color):
    source_dataset = load_dataset(DataSettings(data=convert_to_16_bit(writable_shapes, color=color)))
    table = mtl_core.augment(writable_shapes, out=tmp_path / "out", times=1, colour=False).table
    augmented_dataset = load_dataset(DataSettings(data=table))
    assert len(augmented_dataset.images) == 90 + 54
    assert not augmented_dataset.intensity.accepts_eight_bit

    is_augmented = [image.name.endswith(".tif") for image in augmented_dataset.images]
    augmented_pixels = load_dataset_pixels(augmented_dataset)[is_augmented]
    source_pixels = load_dataset_pixels(source_dataset)[source_dataset.get_split_rows("train")]
    assert augmented_pixels.mean((0, 1, 2)) == pytest.approx(source_pixels.mean((0, 1, 2)), abs=8)
    assert augmented_pixels.std() == pytest.approx(source_pixels.std(), rel=0.2)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="cached"),
        pytest.param(
            {"depth": "partial", "augmentation": "crop", "lr": 1e-3}, id="partial", marks=pytest.mark.slow
        ),
    ],
)
def test_run_and_model_keep_intensity_range(client, shapes, writable_shapes, tiny, options):
    table = convert_to_16_bit(writable_shapes, color=True)
    result = mtl_core.train(table, **tiny, **options, epochs=8, tasks=["colour"])
    assert result.test["colour"].accuracy > 0.8
    assert mtl_core.evaluate(result.model_uri, table).scores == result.test

    model = mlflow.pyfunc.load_model(mtl_core.register(result.run_id, name="again").model_uri)
    assert len(model.predict(model.input_example)) == 1
    with pytest.raises(mlflow.MlflowException, match=r"8.bit"):
        model.predict(shapes.parent / "images/000.png")


def test_champion_of_other_bit_depth_blocks_promotion(client, shapes, writable_shapes, tiny):
    options = tiny | {"depth": "neck", "epochs": 4, "name": "shapes", "promote": True}
    assert mtl_core.train(shapes, **options).promotion.promoted
    promotion = mtl_core.train(convert_to_16_bit(writable_shapes), **options).promotion
    assert not promotion.promoted
    assert "8-bit" in promotion.reason
