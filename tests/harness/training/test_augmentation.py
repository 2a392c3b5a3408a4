import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from bench.training.augmentation import shift_images, zoom_images

seeds = st.integers(0, 999)
sides = st.integers(1, 40)
max_changes = st.floats(0, 0.5)


@given(seeds, st.integers(1, 3), st.integers(2, 6))
def test_shift_returns_a_crop_of_the_replicate_padded_image(seed, pixels, side):
    torch.manual_seed(seed)
    images = torch.rand(5, 3, side, side)
    crops = pad(images, [pixels] * 4, mode="replicate").unfold(2, side, 1).unfold(3, side, 1)
    is_match = (crops == shift_images(images, pixels)[:, :, None, None]).all((1, 4, 5))
    assert is_match.flatten(1).any(1).all()


@given(seeds, sides)
def test_zoom_without_change_or_resizing_is_the_identity(seed, side):
    torch.manual_seed(seed)
    images = torch.rand(4, 3, side, side)
    torch.testing.assert_close(zoom_images(images, side, 0), images, atol=1e-4, rtol=0)


@given(seeds, sides, sides, max_changes)
def test_zoom_preserves_constant_channels(seed, input_side, output_side, max_change):
    torch.manual_seed(seed)
    colors = torch.rand(4, 3, 1, 1)
    actual = zoom_images(colors.expand(-1, -1, input_side, input_side), output_side, max_change)
    torch.testing.assert_close(actual, colors.expand(-1, -1, output_side, output_side))


@given(seeds, sides, sides, max_changes)
def test_zoom_is_linear_at_a_fixed_seed(seed, input_side, output_side, max_change):
    def zoom_with_seed(images):
        torch.manual_seed(seed)
        return zoom_images(images, output_side, max_change)

    first, second = torch.rand(2, 4, 3, input_side, input_side, generator=torch.Generator().manual_seed(seed))
    torch.testing.assert_close(zoom_with_seed(first + 2 * second), zoom_with_seed(first) + 2 * zoom_with_seed(second))


@given(seeds, st.integers(8, 64), st.floats(0.1, 0.5))
def test_zoom_moves_each_image_independently_by_at_most_max_change(seed, output_side, max_change):
    def build_coordinate_image(side):
        """Return an image whose two channels are the row and column coordinates, from 0 to 1."""
        centers = (torch.arange(side) + 0.5) / side
        return torch.stack(torch.meshgrid(centers, centers, indexing="ij"))

    torch.manual_seed(seed)
    input_side = 64
    zoomed = zoom_images(build_coordinate_image(input_side).expand(16, -1, -1, -1), output_side, max_change)
    displacement = zoomed - build_coordinate_image(output_side)
    assert displacement.abs().max() <= max_change + 1 / input_side
    assert (displacement.mean((2, 3)).std(0) > max_change / 10).all()
