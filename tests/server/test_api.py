"""Tests for the JSON API, against a server subprocess."""

import contextlib
import csv
import io
import itertools
import random
import shutil
import threading
import time
from http import HTTPStatus

import av
import numpy as np
import pytest
from PIL import Image

import tcgl_jax
from tcgl_jax import UserError, build_index, classify, open_index
from tcgl_jax.data_pipelines.datasets.catalog import TimeRange
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.server.access_control import MAX_JSON_BYTES, MAX_UPLOAD_BYTES
from tests.data_pipelines.media import encode_video
from tests.server.client import run_server
from tests.support import make_seeded_clips


def create_indexed_videos(directory, tiny_overrides, tiny_hub_directory):
    """Creates `directory/videos`, with 20 short videos, one of 30 s and a text file, and `directory/index`."""
    video_directory = directory / "videos"
    shutil.copytree(tiny_overrides["data.path"], video_directory, ignore=shutil.ignore_patterns("00[2-5]*"))
    encode_video(video_directory / "long.avi", make_seeded_clips((750, 32, 32, 3)), "mpeg4")
    (video_directory / "secret.txt").write_text("not a video")
    build_index(video_directory, directory / "index", tiny_hub_directory / "siglip")
    return video_directory, directory / "index"


@pytest.fixture(scope="module")
def shared_directory(tiny_overrides, tiny_hub_directory, tmp_path_factory):
    """Contains `videos` and `index`, for the tests that modify neither."""
    directory = tmp_path_factory.mktemp("server")
    create_indexed_videos(directory, tiny_overrides, tiny_hub_directory)
    return directory


@pytest.fixture(scope="module")
def client(shared_directory):
    with run_server(shared_directory / "index") as client:
        yield client


def test_api_search_matches_python_search(client, shared_directory):
    video_directory = shared_directory / "videos"
    index = open_index(shared_directory / "index")
    query_path = video_directory / "bob/0000.mp4"

    def assert_same_results(response, expected_hits):
        actual = [(item["path"], item["score"], item["start"], item["end"]) for item in response["items"]]
        assert actual == [
            (hit.path.removeprefix(f"{video_directory}/"), pytest.approx(hit.score, abs=1e-4), hit.start, hit.end)
            for hit in expected_hits
        ]

    assert_same_results(client.request_json("search?text=hop&k=7"), index.search(text="hop", k=7))
    upload_response = client.request_json("search?name=a.MP4", query_path.read_bytes())
    assert_same_results(upload_response, index.search(query_path))
    video_id = upload_response["items"][0]["video"]
    assert_same_results(client.request_json(f"videos/{video_id}/similar"), index.search(query_path))

    embedding = client.request_json("embed", query_path.read_bytes())["embedding"]
    np.testing.assert_allclose(embedding, index.encoder.embed_videos([query_path])[0], atol=1e-5)


def test_api_segment_counts_are_consistent(client):
    clustered_count = sum(cluster["total"] for cluster in client.request_json("kinds"))
    assert clustered_count == client.request_json("index")["segments"] == len(client.list_segments()) == 23


def test_media_routes_transcode_for_browsers_and_support_ranges(client, shared_directory):
    video_id = next(item["video"] for item in client.list_segments() if item["path"] == "long.avi")
    video_route = f"/api/videos/{video_id}"
    thumbnail = client.request(f"{video_route}/thumbnail?start=21").content
    assert Image.open(io.BytesIO(thumbnail)).size == (180, 180)
    with av.open(io.BytesIO(client.request(f"{video_route}/clip?start=12").content)) as clip:
        assert clip.streams.video[0].cctx.codec.name == "h264"
        assert clip.duration / 1e6 == pytest.approx(6, abs=0.25)
    response = client.request(f"{video_route}/file", range="bytes=4-9")
    assert response.status == HTTPStatus.PARTIAL_CONTENT
    assert response.content == (shared_directory / "videos/long.avi").read_bytes()[4:10]


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected_status"),
    [
        ("/api/index", None, {"host": "videos.example"}, 403),
        ("/api/index", None, {"sec_fetch_site": "same-site"}, 403),
        ("/", None, {"sec_fetch_site": "cross-site", "sec_fetch_dest": "iframe"}, 403),
        ("/", None, {"sec_fetch_site": "cross-site", "sec_fetch_dest": "document"}, 200),
        ("/api/undo", b"", {"origin": "http://localhost:1"}, 403),
        ("/api/undo", b"", {"origin": "null"}, 403),
        ("/api/videos/secret.txt/file", None, {}, 404),
        ("/api/videos/..%2Fsecret.txt/thumbnail", None, {}, 404),
        ("/page/../app.py", None, {}, 404),
        ("/api/search", b"x", {"content_length": str(MAX_UPLOAD_BYTES + 1)}, 413),
        ("/api/labels", b"x", {"content_length": str(MAX_JSON_BYTES + 1)}, 413),
        ("/api/search?name=a.png", b"words", {}, 400),
        ("/api/search?text=%20", None, {}, 400),
        ("/api/search?text=a&k=0", None, {}, 422),
        ("/api/labels", [{"video": "a", "label": "b", "start": float("nan")}], {}, 422),
        ("/api/labels", [{"video": "a", "label": "b"}], {}, 404),
        ("/api/classes", {"name": "a\x00"}, {}, 400),
        ("/api/classes", {"name": "\ud800"}, {}, 400),
        ("/api/segments?kind=99", None, {}, 404),
        ("/docs", None, {}, 200),
    ],
)
def test_server_rejects_invalid_and_cross_site_requests(client, path, body, headers, expected_status):
    response = client.request(path, body, **headers)
    assert response.status == expected_status
    assert "default-src 'self'" in response.headers["content-security-policy"]


def test_token_is_required_on_every_route(shared_directory):
    with pytest.raises(UserError, match="token must be 16 to 200"):
        tcgl_jax.serve(shared_directory / "index", token="short")
    token = "t" * 16
    with run_server(shared_directory / "index", "--token", token) as client:
        assert client.url.endswith(f"?token={token}")
        for path in ("/", "/api/index", "/openapi.json", "/?token=x", "/page/app.js"):
            assert client.request(path).status == HTTPStatus.UNAUTHORIZED, path
        assert client.request_json("index", authorization=f"Bearer {token}", host="videos.example")["videos"] == 21


def test_serve_generates_token_for_non_loopback_host(shared_directory, monkeypatch, capsys):
    monkeypatch.setattr("tcgl_jax.server.app.is_loopback", lambda host: False)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    tcgl_jax.serve(shared_directory / "index", port=0)
    _, _, token = capsys.readouterr().out.strip().partition("?token=")
    assert len(token) == 32


def wait_for_indexed_path(client, path, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while path not in {item["path"] for item in client.list_segments()} and time.monotonic() < deadline:
        time.sleep(0.2)


def test_labels_survive_moves_and_pruning_and_are_usable_for_training(tiny_overrides, tiny_hub_directory, tmp_path):
    video_directory, index_directory = create_indexed_videos(tmp_path, tiny_overrides, tiny_hub_directory)
    quoted_label = 'up, "and" down'
    csv_path = tmp_path / "labels.csv"
    with run_server(index_directory) as client:
        items = {(item["path"], item["start"]): item for item in client.list_segments()}
        client.set_label([items["bob/0000.mp4", 0], items["bob/0006.mp4", 0]], quoted_label)
        client.set_label([items["hop/0004.mp4", 0], items["long.avi", 10]], "跳")
        assert all(item["confirmed"] or 0 < item["confidence"] < 1 for item in client.list_segments() if item["label"])
        assert not any(item["confirmed"] for item in client.request_json("next")["items"])

        (video_directory / "bob/0000.mp4").rename(video_directory / "moved.mp4")
        (video_directory / "hop/0004.mp4").rename(tmp_path / "removed.mp4")
        build_index(video_directory, index_directory, prune=True)
        (tmp_path / "removed.mp4").rename(video_directory / "restored.mp4")
        build_index(video_directory, index_directory)
        wait_for_indexed_path(client, "restored.mp4")
        csv_path.write_bytes(client.request("/api/labels.csv").content)
        csv_text = client.request("/api/labels.csv?suggested=true").content.decode("utf-8-sig")
        statuses = [row["status"] for row in csv.DictReader(io.StringIO(csv_text))]
        assert statuses.count("confirmed") == 4 < len(statuses)

        (video_directory / "moved.mp4").write_bytes(b"different content")
        video_id = items["bob/0000.mp4", 0]["video"]
        assert client.request(f"/api/videos/{video_id}/file").status == HTTPStatus.NOT_FOUND

    config = tcgl_jax.load_config("linear", {"data.path": video_directory, "data.splits": csv_path})
    entries = VideoCollection(config.data).get_catalog().entries
    assert {(entry.path, entry.label, entry.time_range) for entry in entries} == {
        ("moved.mp4", quoted_label, None),
        ("bob/0006.mp4", quoted_label, None),
        ("restored.mp4", "跳", None),
        ("long.avi", "跳", TimeRange(10, 20)),
    }
    assert classify(tiny_overrides["data.path"] / "bob/0006.mp4", examples=index_directory)[0].label == quoted_label


@pytest.mark.slow
def test_acknowledged_labels_survive_server_kills(tiny_overrides, tiny_hub_directory, tmp_path):
    _, index_directory = create_indexed_videos(tmp_path, tiny_overrides, tiny_hub_directory)
    rng = random.Random(0)
    class_names = itertools.cycle("abcdefg")
    # Both map segment indices to labels. The pending state includes a change that the server has not acknowledged.
    acknowledged_labels = {}
    pending_labels = None
    for _ in range(21):  # Each restart checks the result of the previous kill.
        with run_server(index_directory) as client:
            items = client.list_segments()
            stored_labels = {index: item["label"] for index, item in enumerate(items) if item["confirmed"]}
            assert stored_labels in (acknowledged_labels, pending_labels)
            acknowledged_labels = stored_labels
            threading.Timer(rng.uniform(0.1, 0.5), client.process.kill).start()
            with contextlib.suppress(OSError):
                while True:
                    item_indices = rng.sample(range(len(items)), 3)
                    label = next(class_names)
                    pending_labels = acknowledged_labels | dict.fromkeys(item_indices, label)
                    client.set_label([items[index] for index in item_indices], label)
                    acknowledged_labels = pending_labels
    assert len(acknowledged_labels) == len(items)
