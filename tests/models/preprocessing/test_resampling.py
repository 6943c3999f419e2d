import numpy as np
import pytest
from PIL import Image

from tcgl_jax.models.preprocessing.resampling import resize_square
from tests.models.synthetic_motion import make_texture


@pytest.mark.parametrize("size", [24, 100])
def test_resize_square_matches_pillow(size):
    image = np.float32(make_texture(0))[:48]
    expected = Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(resize_square(image, size), expected, atol=1e-5)
