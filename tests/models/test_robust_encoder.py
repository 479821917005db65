import pytest
import torch
from helpers import TINY_MODEL

from imwm_agents.models.encoders.robust import RobustEncoder, transform_points


@pytest.mark.parametrize("image_shape", [(64, 64, 3), (120, 160, 3), (68, 60, 1), (8, 500, 4), (3, 3, 2)])
def test_encoder_accepts_any_shape_and_is_independent_of_batch(image_shape):
    encoder = RobustEncoder(image_shape, TINY_MODEL)
    images = torch.randint(256, (3, *image_shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    images[2] = 0
    features = encoder(images)
    assert features.shape == (3, TINY_MODEL.feature_size)
    assert features.isfinite().all()
    torch.testing.assert_close(encoder(images[1:2]), features[1:2])


def test_transform_points_applies_matrix_then_offset():
    transforms = torch.tensor([[[1.0, 2, 10], [3, 4, 20]]])
    assert transform_points(torch.tensor([[[1.0, -1]]]), transforms).tolist() == [[[9, 19]]]
