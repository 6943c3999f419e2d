import numpy as np
import pytest

from tcgl_jax import load_encoder


def test_embed_saves_embeddings_and_reports_unreadable_files(run_command, examples_directory, pretrained_run, tmp_path):
    broken_video = examples_directory / "broken.mp4"
    broken_video.write_text("words")
    output_path = tmp_path / "embeddings.npz"
    flags = "--encoder", pretrained_run, "--out", output_path
    assert "Cannot read" in run_command("embed", examples_directory, *flags)
    with np.load(output_path) as arrays:
        assert arrays["unreadable"].tolist() == [str(broken_video)]
        np.testing.assert_array_equal(arrays["embeddings"], load_encoder(pretrained_run).embed_videos(arrays["paths"]))

    # An unreadable file that is named explicitly gets a row of NaN, and makes the command fail.
    with pytest.raises(SystemExit, match="1 of the 3 videos"):
        run_command("embed", broken_video, examples_directory / "bob", *flags)
    with np.load(output_path) as arrays:
        assert np.isnan(arrays["embeddings"]).all(1).tolist() == [True, False, False]

    with pytest.raises(SystemExit, match=r"must end in \.npz"):
        run_command("embed", examples_directory, "--out", examples_directory / "bob/0000.mp4")
