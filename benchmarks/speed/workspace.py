"""The temporary directory and the input videos that the speed benchmarks share."""

import dataclasses
import functools
import sys
from pathlib import Path

import numpy as np

TCGL_COMMAND = (sys.executable, "-m", "tcgl_jax.cli")

_SYNTHETIC_VIDEO_COUNT = 12


@dataclasses.dataclass(frozen=True)
class Workspace:
    """The files of one `python -m benchmarks` invocation.

    Attributes:
        directory: A temporary directory in which benchmarks write their files.
        video_directory: The directory given by `--videos`, or None to use synthetic videos.
    """

    directory: Path
    video_directory: Path | None

    @functools.cached_property
    def _source_paths(self) -> list[Path]:
        # These modules import PyAV, which the benchmarks that read no video must not require.
        from tcgl_jax.data_pipelines.video.synthetic import render_motion
        from tcgl_jax.data_pipelines.video.writing import write_video
        from tcgl_jax.inference.inputs import list_videos

        video_directory = self.video_directory
        if video_directory is None:
            video_directory = self.directory / "generated"
            for seed in range(_SYNTHETIC_VIDEO_COUNT):
                # The frame count and the upscaled size approximate those of a UCF101 video.
                frames, _ = render_motion("circle", np.random.default_rng(seed), frame_rate=60)
                write_video(video_directory / f"{seed}.mp4", frames.repeat(5, 1).repeat(5, 2), frame_rate=25)
        return [Path(str(path)) for path in list_videos([video_directory])]

    def copy_videos(self, video_count: int) -> Path:
        """Returns a directory of `video_count` distinct files, cycling through the input videos if there are fewer."""
        output_directory = self.directory / f"videos_{video_count}"
        output_directory.mkdir(exist_ok=True)
        for index in range(video_count):
            source_path = self._source_paths[index % len(self._source_paths)]
            # Zero padding makes each digest unique, since tcgl_jax encodes identical files only once.
            content = source_path.read_bytes() + bytes(index)
            (output_directory / f"{index:04d}{source_path.suffix}").write_bytes(content)
        return output_directory
