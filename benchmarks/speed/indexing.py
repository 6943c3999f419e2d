"""Benchmarks the default `tcgl index` from process start to exit. Only compiled code is cached between calls."""

import functools
import io
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import huggingface_hub.constants
import numpy as np

from benchmarks.harness import OURS, Benchmark, Implementation, Workload
from benchmarks.speed.workspace import TCGL_COMMAND, Workspace
from tcgl_jax.index.database import open_database
from tcgl_jax.index.vector_records import decode_vectors


class _FootageSpec(NamedTuple):
    """A set of 16:9 H.264 files."""

    height: int
    keyframe_interval_seconds: int
    megabits_per_second: int
    file_count: int
    seconds_per_file: int


_FOOTAGE_SPECS = {
    "1080p": _FootageSpec(1080, 1, 12, 4, 120),
    "4K": _FootageSpec(2160, 1, 40, 2, 60),
    "long GOP": _FootageSpec(720, 8, 3, 2, 120),
}
_FRAME_RATE = 30
_LOOP_SECONDS = 20
_SOURCE_VIDEO_COUNT = 12
_SHORT_CLIP_COUNT = 60
_TOLERANCE = 0.25  # The peer decodes frames at exact times, whereas tcgl_jax takes nearby keyframes.


def _decode_frames(directory: Path) -> Iterator[av.VideoFrame]:
    for path in sorted(directory.iterdir()):
        with av.open(path) as container:
            yield from container.decode(video=0)


def _encode_loop(source_directory: Path, spec: _FootageSpec) -> bytes:
    """Returns `_LOOP_SECONDS` of the source videos as an MP4, upscaled and with noise to sustain the bit rate."""
    width = spec.height * 16 // 9
    noise_frames = np.random.default_rng(0).integers(0, 7, (8, spec.height * 3 // 2, width), np.uint8)
    keyframe_interval = spec.keyframe_interval_seconds * _FRAME_RATE
    x264_params = f"keyint={keyframe_interval}:scenecut=0:bitrate={1000 * spec.megabits_per_second}"
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as output:
        codec_options = {"preset": "superfast", "x264-params": x264_params}
        stream = output.add_stream("libx264", _FRAME_RATE, codec_options, width=width, height=spec.height)
        frames = itertools.islice(_decode_frames(source_directory), _FRAME_RATE * _LOOP_SECONDS)
        for frame_number, frame in enumerate(frames, start=1):
            # Cropping the top and bottom sixths removes any letterbox bars.
            pixels = frame.to_ndarray(format="rgb24")[frame.height // 6 : -frame.height // 6]
            cropped_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            planes = cropped_frame.reformat(width, spec.height, "yuv420p").to_ndarray()
            planes = planes + noise_frames[frame_number % len(noise_frames)]
            output.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        output.mux(stream.encode())
    return buffer.getvalue()


def _write_repeated_loop(path: Path, loop: bytes, repeat_count: int) -> None:
    """Writes the packets of the MP4 `loop` to `path`, `repeat_count` times in sequence, without re-encoding."""
    with av.open(path, "w") as output:
        output.metadata["title"] = path.stem  # Makes the digest unique, since identical files are encoded only once.
        for repeat_index in range(repeat_count):
            with av.open(io.BytesIO(loop)) as source:
                if repeat_index == 0:
                    stream = output.add_stream_from_template(source.streams[0])
                for packet in source.demux():
                    if packet.size:
                        offset = int(Fraction(repeat_index * _LOOP_SECONDS) / packet.time_base)
                        packet.pts += offset
                        packet.dts += offset
                        packet.stream = stream
                        output.mux(packet)


def _index_videos(video_directory: Path) -> np.ndarray:
    """Runs `tcgl index` with an empty feature cache, and returns each video's mean embedding, [videos, D]."""
    with tempfile.TemporaryDirectory() as cache_directory:
        index_directory = Path(cache_directory, "index")
        environment = os.environ | {
            "XDG_CACHE_HOME": cache_directory,
            "JAX_COMPILATION_CACHE_DIR": f"{video_directory}.compiled",
            "HF_HOME": huggingface_hub.constants.HF_HOME,
        }
        command = [*TCGL_COMMAND, "index", str(video_directory), "--out", str(index_directory)]
        subprocess.run(command, check=True, capture_output=True, env=environment)
        with open_database(index_directory) as database:
            vectors = decode_vectors(database.map_segment_records())
            return np.stack([vectors[row.segment_slice].mean(0) for row in database.list_rows()])


def make_workload(video_directory: Path) -> Workload:
    """Returns a workload that indexes `video_directory` with `tcgl index`."""
    return functools.partial(_index_videos, video_directory)


def make_peer_workload(video_directory: Path, runtime: str) -> Workload:
    """Returns a workload that embeds `video_directory` in a new process, with `runtime` "PyTorch" or "OpenVINO"."""
    output_path = f"{video_directory}.npy"
    command = [sys.executable, "-m", "benchmarks.peers.indexing", str(video_directory), runtime, output_path]

    def run_peer() -> np.ndarray:
        subprocess.run(command, check=True, capture_output=True)
        return np.load(output_path)

    return run_peer


def _create_benchmark(video_directory: Path, item_count: int, unit: str) -> Benchmark:
    implementations = {OURS: Implementation(f"{__name__}:make_workload", (video_directory,))}
    for runtime in ("OpenVINO", "PyTorch"):
        peer = Implementation(f"{__name__}:make_peer_workload", (video_directory, runtime))
        implementations[f"PyAV and {runtime}"] = peer
    return Benchmark(item_count, unit, implementations, _TOLERANCE)


def _create_footage_benchmark(workspace: Workspace, name: str) -> Benchmark:
    spec = _FOOTAGE_SPECS[name]
    loop = _encode_loop(workspace.copy_videos(_SOURCE_VIDEO_COUNT), spec)
    video_directory = workspace.directory / name
    video_directory.mkdir()
    for index in range(spec.file_count):
        _write_repeated_loop(video_directory / f"{index}.mp4", loop, spec.seconds_per_file // _LOOP_SECONDS)
    return _create_benchmark(video_directory, spec.file_count * spec.seconds_per_file, "seconds")


def _create_short_clips_benchmark(workspace: Workspace) -> Benchmark:
    return _create_benchmark(workspace.copy_videos(_SHORT_CLIP_COUNT), _SHORT_CLIP_COUNT, "videos")


def get_benchmarks(workspace: Workspace) -> dict[str, Callable[[], Benchmark]]:
    """Returns factories for the benchmarks on long, high-resolution footage and on the unmodified input videos."""
    factories = {name: functools.partial(_create_footage_benchmark, workspace, name) for name in _FOOTAGE_SPECS}
    return {**factories, "short clips": functools.partial(_create_short_clips_benchmark, workspace)}
