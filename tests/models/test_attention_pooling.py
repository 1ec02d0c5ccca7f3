import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mtl_core.models.attention_pooling import COLOR_BIN_COUNT, compute_color_histograms


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(16, 70), st.integers(1, 6))
def test_color_histograms_are_probability_distributions(image_size, grid_height):
    generator = torch.Generator().manual_seed(image_size)
    images = torch.randint(256, (2, image_size, image_size, 3), generator=generator).byte()
    images[0, :9], images[1, :9] = 0, 255
    histograms = compute_color_histograms(images, (grid_height, grid_height + 1))
    patch_count = grid_height * (grid_height + 1)
    assert histograms.shape == (2, patch_count, COLOR_BIN_COUNT)
    assert histograms.min() >= 0
    torch.testing.assert_close(histograms.sum(dim=2), torch.ones(2, patch_count))


def test_color_histograms_are_in_row_major_order():
    image = torch.zeros(1, 28, 28, 3, dtype=torch.uint8)
    image[0, :14, 14:, 0] = 255
    top_left, top_right, bottom_left, _ = compute_color_histograms(image, (2, 2))[0]
    assert torch.equal(top_left, bottom_left)
    assert top_left @ top_right == 0
