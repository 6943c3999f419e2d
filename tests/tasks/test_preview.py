import numpy as np
import pytest
from PIL import Image

import tcgl_jax
from tcgl_jax import cli


def test_preview_draws_training_batch(tiny_overrides, tmp_path, monkeypatch):
    from tcgl_jax.tasks import preview

    draw_calls = []
    draw_preview = preview.draw_preview

    def record_draw_call(*arguments):
        draw_calls.append(arguments)
        return draw_preview(*arguments)

    monkeypatch.setattr(preview, "draw_preview", record_draw_call)
    overrides = tiny_overrides | {"loss.view1.edge_removal": 1, "clip.input": "motion", "loss.intra_reads_map": False}
    config_flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    cli.main(["preview", "--out", str(tmp_path / "preview.png"), *config_flags])

    ((_, image_rows, snippet_order, graphs),) = draw_calls
    assert Image.open(tmp_path / "preview.png").width == 1200
    assert sorted(snippet_order) == [0, 1, 2]
    np.testing.assert_allclose(image_rows["frame-set input"].mean(2), 0.5, atol=1e-5)
    assert [view.edges.tolist() for view in graphs["Snippet graph"]] == [[False, False], [True, True]]


def test_preview_rejects_non_pretraining_config():
    with pytest.raises(tcgl_jax.UserError, match="Only a pretraining config"):
        tcgl_jax.preview("linear")
