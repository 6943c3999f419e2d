import jax
import numpy as np
import pytest

from tcgl_jax import UserError, load_encoder
from tcgl_jax.encoders.adapted import AdaptedEncoder
from tcgl_jax.encoders.routing import route_query
from tcgl_jax.encoders.text import require_text_encoder
from tcgl_jax.models.adapter import get_adapter_shapes
from tcgl_jax.utils.arrays import l2_normalize

pytestmark = pytest.mark.usefixtures("mock_hub")


def create_adapted_encoder(base):
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), get_adapter_shapes(base.dimensions, 4))
    return AdaptedEncoder(base, np.zeros(base.dimensions, np.float32), params)


@pytest.mark.parametrize(
    ("source", "expected_sources"),
    [
        ("xclip_whole+siglip2", {"text": "siglip2", "image": "siglip2", "video": "xclip_whole", "example": ""}),
        ("resnet50+xclip", {"text": "xclip", "image": "", "video": "", "example": ""}),
    ],
)
def test_route_query_selects_preferred_member(source, expected_sources):
    """An empty source is that of the ensemble itself."""
    ensemble = load_encoder(source)
    assert {kind: route_query(ensemble, kind).encoder.source for kind in expected_sources} == expected_sources


@pytest.mark.parametrize("kind", ["text", "video"])
def test_query_vector_gives_cosine_similarity_in_nested_encoders(kind):
    encoder = load_encoder(["resnet50", create_adapted_encoder(load_encoder("siglip2+xclip_whole"))])
    route = route_query(encoder, kind)
    rng = np.random.default_rng(0)
    indexed_vector = encoder.normalize_embeddings(rng.standard_normal(encoder.dimensions, np.float32))
    embedding = rng.standard_normal(route.encoder.dimensions, np.float32)
    expected = route.encoder.normalize_embeddings(embedding) @ l2_normalize(indexed_vector[route.columns])
    assert route.to_query_vector(embedding) @ indexed_vector == pytest.approx(expected, abs=1e-5)


def test_require_text_encoder_rejects_encoder_without_text_tower():
    with pytest.raises(UserError, match="resnet50 has no text tower"):
        require_text_encoder(load_encoder("resnet50"))
