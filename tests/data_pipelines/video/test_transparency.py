import numpy as np
import pytest
from PIL import Image

from tcgl_jax.data_pipelines.datasets.catalog import WHOLE_FILE
from tcgl_jax.data_pipelines.sampling.direct_loading import read_segment_clips
from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, UniformSampler
from tcgl_jax.data_pipelines.video import sparse_decoding
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tests.data_pipelines.media import decode_video, encode_video

ENCODER_ARGUMENTS = {
    "qtrle.mov": {"codec": "qtrle", "pixel_format": "argb"},
    "prores.mov": {"codec": "prores_ks", "pixel_format": "yuva444p10le"},
    "ffv1.mkv": {"codec": "ffv1", "pixel_format": "yuva420p"},
    "a.apng": {"codec": "apng", "pixel_format": "rgba"},
    "vp8.webm": {"codec": "libvpx", "pixel_format": "yuva420p", "codec_options": {"auto-alt-ref": "0"}},
    "vp9.webm": {"codec": "libvpx-vp9", "pixel_format": "yuva420p"},
}


def make_moving_square(level, alpha=255):
    """Returns RGBA frames of one gray `level`, in which only the alpha channel shows the square."""
    frames = np.full((4, 32, 64, 4), level, np.uint8)
    frames[..., 3] = 0
    for index, frame in enumerate(frames):
        frame[8:24, 16 * index : 16 * index + 16, 3] = alpha
    return frames


def composite_over_gray(frames):
    opacity = frames[..., 3:] / 255
    return opacity * frames[..., :3] + (1 - opacity) * 128


def write_rgba(path, frames):
    """Writes a video, a Pillow animation or a frame directory, depending on the name of `path`."""
    if path.name in ENCODER_ARGUMENTS:
        return encode_video(path, frames, **ENCODER_ARGUMENTS[path.name])
    images = [Image.fromarray(frame) for frame in frames]
    if path.suffix:
        images[0].save(path, save_all=True, append_images=images[1:], duration=40, lossless=True, disposal=2)
    else:
        path.mkdir()
        for index, image in enumerate(images):
            if index % 2:  # Also covers transparency in a palette.
                image = image.quantize()
            image.save(path / f"{index}.png")
    return path


@pytest.mark.parametrize(("level", "alpha"), [(0, 255), (255, 255), (0, 100)])
@pytest.mark.parametrize("name", [*ENCODER_ARGUMENTS, "a.webp", "a.gif", "frames"])
def test_transparent_video_is_composited_over_gray(tmp_path, name, level, alpha):
    frames = make_moving_square(level, 255 if name == "a.gif" else alpha)  # GIF has no partial transparency.
    assert np.abs(decode_video(write_rgba(tmp_path / name, frames)) - composite_over_gray(frames)).mean() < 1.5


def test_transparent_colors_do_not_bleed_when_scaling(tmp_path):
    frames = make_moving_square(0)
    frames[frames[..., 3] == 0] = 255, 0, 0, 0
    scaled_frames = decode_video(write_rgba(tmp_path / "qtrle.mov", frames), FrameFormat(short_side=8))
    assert np.ptp(scaled_frames, axis=-1).max() <= 2


def test_sparse_decoding_keeps_webm_alpha(tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_decoding, "_MIN_PIXELS", 0)
    frames = make_moving_square(0)
    path = write_rgba(tmp_path / "vp9.webm", frames)
    sampling_spec = ClipSamplingSpec(FrameFormat(), 32, UniformSampler(frame_count=4, max_clips=1))
    ((_, clips),) = read_segment_clips(path, sampling_spec, [WHOLE_FILE], threads=1)
    assert np.abs(clips[0] - composite_over_gray(frames)[:, :, 16:48]).mean() < 1.5


@pytest.mark.parametrize("alpha", [0, 255])
def test_unused_alpha_channel_is_ignored(tmp_path, alpha):
    frames = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 4), np.uint8)
    frames[..., 3] = alpha
    path = encode_video(tmp_path / "a.avi", frames, "rawvideo", "bgra")
    np.testing.assert_array_equal(decode_video(path), frames[..., :3])
