"""Load-tests `tcgl serve` on 100,000 segments: first idle, then with 20 clients while the index is being updated."""

import dataclasses
import json
import random
import shutil
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tcgl_jax
from benchmarks.speed.workspace import TCGL_COMMAND
from tcgl_jax.data_pipelines.video.synthetic import render_motion
from tcgl_jax.index.building import DEFAULT_SEGMENT_SECONDS, PARTS_PER_SEGMENT
from tcgl_jax.index.database import open_database
from tcgl_jax.index.video_rows import FileVersion, read_file_state

_VIDEO_COUNT = 10_000
_SEGMENTS_PER_VIDEO = 10
_CLUSTER_COUNT = 50
_CLASS_COUNT = 26
_CLIENT_COUNT = 20
_LOAD_MINUTES = 5
_LABELING_PROBABILITY = 0.1
_REQUEST_TIMEOUT_SECONDS = 120
_MAX_REPORTED_ERRORS = 5
_QUERY_WORDS = "dog bicycle beach crowd kitchen snow football piano baby street".split()


def build_large_index(video_directory: Path, index_directory: Path) -> None:
    """Builds an index for the default encoder with 100,000 segments, without encoding them.

    Every file is a copy of one 100-second video, but has a fake digest and random, clustered embeddings.

    Args:
        video_directory: Where to write the videos.
        index_directory: Where to write the index.
    """
    rng = np.random.default_rng(0)
    source_path = video_directory / "first.mp4"
    frames, _ = render_motion("bob", rng)
    tcgl_jax.write_video(source_path, frames[:50], frame_rate=0.5)
    tcgl_jax.build_index(video_directory, index_directory)

    time_ranges = DEFAULT_SEGMENT_SECONDS * (np.arange(_SEGMENTS_PER_VIDEO, dtype=float)[:, None] + [0, 1])
    with open_database(index_directory) as database:
        embedding_size = database.metadata["dimensions"]
        centroids = rng.standard_normal((_CLUSTER_COUNT, 1, embedding_size), np.float32)
        shared_component = 0.7 * centroids[0]
        for video_index in range(_VIDEO_COUNT):
            cluster_indices = rng.integers(_CLUSTER_COUNT, size=_SEGMENTS_PER_VIDEO)
            noise = rng.standard_normal((_SEGMENTS_PER_VIDEO, PARTS_PER_SEGMENT, embedding_size), np.float32)
            features = centroids[cluster_indices] + shared_component + noise
            path = video_directory / f"{video_index:05d}.mp4"
            shutil.copy(source_path, path)
            digest = f"{video_index:064x}"[::-1]  # Reversed, so that the digests differ in their prefixes.
            database.add_video(path.name, FileVersion(read_file_state(path), digest), time_ranges, features)
        database.commit()


class _Client:
    """Sends the requests that the server's page does."""

    def __init__(self, base_url: str) -> None:
        self._base_url = base_url
        self._segments = self._send_request("segments?limit=1000")["items"]

    def _send_request(self, route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._base_url}api/{route}", data, {"content-type": "application/json"})
        with urllib.request.urlopen(request, timeout=_REQUEST_TIMEOUT_SECONDS) as response:
            content = response.read()
        return json.loads(content) if content.startswith((b"{", b"[")) else content

    def search_text(self, text: str) -> None:
        self._send_request(f"search?text={text}&k=60")

    def label_segment(self, segment_index: int) -> None:
        """Labels a segment, and then fetches the updated class counts and the segments to label next."""
        segment = self._segments[segment_index]
        label = {key: segment[key] for key in ("video", "start", "end")} | {"label": str(segment_index % _CLASS_COUNT)}
        self._send_request("labels", [label])
        self._send_request("index")
        self._send_request("next")

    def perform_random_action(self, rng: random.Random) -> None:
        segment = rng.choice(self._segments)
        routes = (
            f"search?text={rng.choice(_QUERY_WORDS)}+{rng.choice(_QUERY_WORDS)}&k=60",
            f"videos/{segment['video']}/similar?start={segment['start']}&end={segment['end']}&k=60",
            f"videos/{segment['video']}/thumbnail?start={segment['start']}",
            f"segments?offset={rng.randrange(90_000)}",
            "kinds",
        )
        if rng.random() < _LABELING_PROBABILITY:
            self.label_segment(rng.randrange(len(self._segments)))
        else:
            self._send_request(rng.choice(routes))


@dataclasses.dataclass
class _ThreadResult:
    completed_count: int = 0
    errors: list[str] = dataclasses.field(default_factory=list)


def _simulate_user(client: _Client, seed: int, deadline: float) -> _ThreadResult:
    rng = random.Random(seed)
    result = _ThreadResult()
    while time.monotonic() < deadline:
        try:
            client.perform_random_action(rng)
            result.completed_count += 1
        except OSError as error:
            result.errors.append(repr(error))
    return result


def _update_index_repeatedly(video_directory: Path, index_directory: Path, deadline: float) -> _ThreadResult:
    """Adds one video and runs `tcgl index`, again and again until `deadline`."""
    command = [*TCGL_COMMAND, "index", str(video_directory), "--out", str(index_directory)]
    result = _ThreadResult()
    while time.monotonic() < deadline:
        seed = result.completed_count + 1
        frames, _ = render_motion("hop", np.random.default_rng(seed))
        tcgl_jax.write_video(video_directory / f"new{seed}.mp4", frames, frame_rate=25)
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            result.errors.append(process.stderr)
        result.completed_count += 1
    return result


def _monitor_memory(process: psutil.Process, deadline: float) -> list[float]:
    """Samples the process's private resident memory until `deadline`, and returns each minute's median, in GB."""
    samples = []
    while time.monotonic() < deadline:
        memory = process.memory_info()
        samples.append((memory.rss - memory.shared) / 1e9)
        time.sleep(1)
    return [round(float(np.median(minute)), 2) for minute in np.array_split(samples, _LOAD_MINUTES)]


def _measure_median_seconds(function: Callable[[Any], None], arguments: list[Any]) -> float:
    durations = []
    for argument in arguments:
        start = time.perf_counter()
        function(argument)
        durations.append(time.perf_counter() - start)
    return round(statistics.median(durations), 3)


def _measure_idle_latency(client: _Client) -> dict[str, float]:
    for segment_index in range(100, 200, 3):  # Gives every class a label.
        client.label_segment(segment_index)
    return {
        "text_seconds": _measure_median_seconds(client.search_text, _QUERY_WORDS),
        "label_to_suggestions_seconds": _measure_median_seconds(client.label_segment, list(range(10))),
    }


def _measure_under_load(
    client: _Client, server: psutil.Process, video_directory: Path, index_directory: Path
) -> dict[str, Any]:
    deadline = time.monotonic() + 60 * _LOAD_MINUTES
    with ThreadPoolExecutor(_CLIENT_COUNT + 1) as executor:
        user_futures = [executor.submit(_simulate_user, client, seed, deadline) for seed in range(_CLIENT_COUNT)]
        update_future = executor.submit(_update_index_repeatedly, video_directory, index_directory, deadline)
        memory_gb_by_minute = _monitor_memory(server, deadline)
    user_results = [future.result() for future in user_futures]
    update_result = update_future.result()
    errors = [error for result in (update_result, *user_results) for error in result.errors]
    return {
        "updates": update_result.completed_count,
        "requests": sum(result.completed_count for result in user_results),
        "errors": errors[:_MAX_REPORTED_ERRORS],
        "gb_by_minute": memory_gb_by_minute,
    }


def run_load_test(directory: Path) -> dict[str, Any]:
    """Serves a large index on a local port, and measures the server.

    Args:
        directory: Where to write the videos and the index.

    Returns:
        The start-up time and idle latencies, in seconds. Then, under load: the numbers of index `updates` and of user
        actions (`requests`), the first few `errors`, and the server's memory (`gb_by_minute`).
    """
    video_directory = directory / "videos"
    index_directory = directory / "index"
    build_large_index(video_directory, index_directory)

    start = time.perf_counter()
    server = psutil.Popen([*TCGL_COMMAND, "serve", index_directory, "--port", "0"], stdout=subprocess.PIPE, text=True)
    try:
        base_url = server.stdout.readline().split()[-1]
        client = _Client(base_url)
        results = {"start_seconds": round(time.perf_counter() - start), **_measure_idle_latency(client)}
        return results | _measure_under_load(client, server, video_directory, index_directory)
    finally:
        server.kill()
