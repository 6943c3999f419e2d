"""End-to-end tests of labeling, duplicates and playback, with two Chromium tabs on one server."""

import contextlib
import csv
import io
import shutil

import numpy as np
import pytest

from tcgl_jax import build_index, save_search_page, write_video
from tcgl_jax.index.search import Hit
from tcgl_jax.labeling.label_store import LabelStore
from tests.data_pipelines.media import encode_video, make_numbered_frames, read_frame_number
from tests.index.footage import FRAME_RATE, render_clouds, render_exercise
from tests.server.browser_helpers import expect_element, open_page, wait_for_video, wait_until
from tests.server.client import run_server

pytestmark = pytest.mark.slow

# Videos with numbered frames, and the timestamp of the first frame of each, in seconds.
FIRST_TIMESTAMPS = {"at_100.mp4": 100, "at_0.2.mp4": 0.2, "at_100.mkv": 100}
NUMBERED_FRAME_RATE = 25
SEEK_FINISHED = "video.readyState > 1 && !video.seeking"


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tabs") / "videos"
    scenes = [render_clouds(seed, 10) for seed in (1, 2)]
    write_video(directory / "long.mp4", np.concatenate([scenes[0], scenes[0][::-1], scenes[1]]), FRAME_RATE)
    for index in range(6):  # One-second clips that alternate between the scenes.
        frames = scenes[index % 2][index * FRAME_RATE : (index + 1) * FRAME_RATE]
        write_video(directory / f"clip{index}.mp4", frames, FRAME_RATE)
    shutil.copy(directory / "clip5.mp4", directory / "identical.mp4")
    for seed in (1, 2):
        write_video(directory / f"repetition{seed}.mp4", render_exercise(seed), FRAME_RATE)
    write_video(directory / "repetition1 copy.mp4", render_exercise(1)[:, :, ::-1], FRAME_RATE, crf=26)
    for name, first_timestamp in FIRST_TIMESTAMPS.items():
        timestamps = [first_timestamp + index / NUMBERED_FRAME_RATE for index in range(150)]
        encode_video(directory / name, make_numbered_frames(range(150)), timestamps=timestamps)
    return directory


@pytest.fixture(scope="module")
def index_directory(video_directory, tiny_hub_directory):
    directory = video_directory.with_name("index")
    build_index(video_directory, directory, tiny_hub_directory / "siglip")
    return directory


@pytest.fixture(scope="module")
def client(index_directory):
    with run_server(index_directory) as client:
        yield client


@pytest.fixture
def label_store(index_directory):
    return LabelStore(index_directory)


@pytest.fixture
def tabs(browser, client, label_store):
    """Deletes all labels, and yields two tabs that show all videos."""
    label_store.path.unlink(missing_ok=True)
    with (
        browser.new_context(viewport={"width": 800, "height": 500}) as context,
        open_page(context, client) as first_tab,
        open_page(context, client) as second_tab,
    ):
        for tab in (first_tab, second_tab):
            tab.get_by_text("All videos").click()
            expect_element(tab, "h1").to_have_text("All videos")
        yield first_tab, second_tab


def get_card(tab, video_name, segment_index=0):
    return tab.locator(".card", has_text=video_name).nth(segment_index)


def read_stored_ranges(label_store):
    """Returns the sorted (path, start, end, label) of each stored label."""
    return sorted(
        (time_range.path, round(time_range.start, 1), round(time_range.end, 1), label)
        for time_range, label in label_store.read_labels().labels
    )


def read_labels_by_path(label_store):
    return {path: label for path, _, _, label in read_stored_ranges(label_store)}


def type_label(tab, video_name, label):
    get_card(tab, video_name).locator("input").click()
    tab.keyboard.type(label)
    expect_element(tab, "#label-input").to_have_value(label)
    tab.keyboard.press("Enter")
    expect_element(tab, "#undo").to_have_text(f"Undo labeling {video_name} as “{label}”")


def open_paused_player(tab, video_name):
    get_card(tab, video_name).click()
    wait_for_video(tab, "video.readyState > 1 && !video.paused")
    tab.get_by_label("Play or pause").click()


def seek_player(tab, seconds):
    tab.locator(".timeline input").fill(str(seconds))
    wait_for_video(tab, SEEK_FINISHED)


def label_range(tab, start, end, label):
    """Labels a time range in the open player, which then closes."""
    seek_player(tab, start)
    tab.click("#set-range-start")
    seek_player(tab, end)
    tab.click("#set-range-end")
    tab.fill("#range-form input", label)
    tab.keyboard.press("Enter")
    expect_element(tab, "#viewer").to_be_hidden()


def read_displayed_time(video_locator):
    """Returns the time in seconds of the numbered frame that a video element displays."""
    rgba_row = video_locator.evaluate("""(video) => {
        const context = new OffscreenCanvas(192, 1).getContext("2d");
        context.drawImage(video, 0, 0, 192, 1);
        return [...context.getImageData(0, 0, 192, 1).data];
    }""")
    return read_frame_number(np.reshape(rgba_row, (1, 192, 4))[..., :3]) / NUMBERED_FRAME_RATE


@contextlib.contextmanager
def suspend_polling(tab, client):
    """Freezes the history that `tab` receives, to simulate the stale state before its next poll."""
    history = client.request_json("history")
    expect_element(tab, "#undo small").to_have_text(history["undo"])
    tab.route("**/api/history", lambda route: route.fulfill(json=history))
    yield
    tab.unroute("**/api/history")


def test_typed_labels_trigger_no_shortcuts_and_undo_syncs_across_tabs(tabs, label_store):
    first_tab, second_tab = tabs
    expected = {"clip0.mp4": "jump", "clip1.mp4": "push ups", "clip2.mp4": "1 up / lunge", "clip3.mp4": "Arm curl"}
    for video_name, label in expected.items():
        type_label(first_tab, video_name, label)
    first_tab.keyboard.type("up\n")  # The focus has moved to the next card, which is not selected.
    expected["clip4.mp4"] = "up"
    expect_element(second_tab, ".chip.confirmed").to_have_text([f"{label}✓" for label in expected.values()])
    assert read_labels_by_path(label_store) == expected

    first_tab.keyboard.press("Control+z")
    first_tab.keyboard.press("Control+z")
    expect_element(first_tab, "#status").to_have_text("Undid labeling clip3.mp4 as “Arm curl”.")
    expect_element(second_tab, "#redo").to_have_text("Redo labeling clip3.mp4 as “Arm curl”")
    expect_element(second_tab, ".chip.confirmed").to_have_count(3)
    second_tab.click("#redo")
    second_tab.keyboard.press("Control+Shift+z")
    expect_element(first_tab, ".chip.confirmed").to_have_count(5)
    assert read_labels_by_path(label_store) == expected


def test_stale_tab_does_not_overwrite_newer_labels(tabs, client, label_store):
    first_tab, second_tab = tabs
    type_label(first_tab, "clip0.mp4", "a")
    type_label(first_tab, "clip1.mp4", "b")
    unlabeled_names = ("clip2.mp4", "clip3.mp4", "clip4.mp4")
    for name in unlabeled_names:
        expect_element(second_tab, f".card:has-text('{name}') .suggested").to_have_count(1)
    with suspend_polling(second_tab, client):
        type_label(first_tab, "clip2.mp4", "corrected")
        type_label(first_tab, "clip3.mp4", "also corrected")
        second_tab.click("#undo")
        expect_element(second_tab, "#status.error").to_contain_text("changed elsewhere")
        suggested_label = get_card(second_tab, "clip4.mp4").locator(".suggested span").inner_text()
        for name in unlabeled_names:
            get_card(second_tab, name).locator("input").click()
        second_tab.click("#accept-suggestions")
        expect_element(second_tab, "#status").to_have_text("Saved 1 label. Skipped 2 outdated suggestions.")
    expected = ["a", "b", "corrected", "also corrected", suggested_label]
    assert list(read_labels_by_path(label_store).values()) == expected
    for tab in tabs:
        expect_element(tab, ".chip.confirmed").to_have_text([f"{label}✓" for label in expected])
        expect_element(tab, "#undo").to_have_text(f"Undo labeling clip4.mp4 as “{suggested_label}”")


def test_two_ranges_in_one_segment_stay_confirmed(tabs, client, label_store):
    first_tab, second_tab = tabs
    first_segment = ".card:has-text('long.mp4') >> nth=0"
    type_label(first_tab, "clip0.mp4", "c")
    type_label(first_tab, "clip1.mp4", "d")
    expect_element(second_tab, f"{first_segment} >> .suggested").to_have_count(1)
    with suspend_polling(second_tab, client):
        for start, end, label in ((1, 4, "a"), (6, 9, "b")):
            open_paused_player(first_tab, "long.mp4")
            label_range(first_tab, start, end, label)
        get_card(second_tab, "long.mp4").locator("input").click()
        second_tab.click("#accept-suggestions")
        expect_element(second_tab, "#status").to_contain_text("Skipped 1")
    assert read_stored_ranges(label_store)[2:] == [("long.mp4", 1, 4, "a"), ("long.mp4", 6, 9, "b")]
    expected_chips = ["a0:01\N{EN DASH}0:04 ✓", "b0:06\N{EN DASH}0:09 ✓"]
    for tab in tabs:
        expect_element(tab, f"{first_segment} >> .chip").to_have_text(expected_chips)
    second_tab.goto(f"{client.origin}/#view=class&label=a&confirmed=true")
    expect_element(second_tab, "h1").to_have_text("a: 1 confirmed")
    open_paused_player(first_tab, "long.mp4")
    expect_element(first_tab, ".confirmed-ranges i").to_have_text(["a", "b"])


def test_accepting_suggestion_preserves_overlapping_range(tabs):
    first_tab, second_tab = tabs
    type_label(first_tab, "clip1.mp4", "b")
    open_paused_player(first_tab, "long.mp4")
    label_range(first_tab, 12, 24, "a")
    third_segment_chips = ".card:has-text('long.mp4') >> nth=2 >> .chip"
    expect_element(second_tab, f"{third_segment_chips} >> span").to_have_text(["a", "b"])

    def export_ranges():
        with first_tab.expect_download() as download:
            first_tab.click("text=Export with suggested")
        rows = csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig")))
        return [(row["label"], row["start"], row["end"], row["status"]) for row in rows if row["path"] == "long.mp4"]

    assert export_ranges()[-2:] == [("a", "12.0", "24.0", "confirmed"), ("b", "24.0", "30.0", "suggested")]
    get_card(second_tab, "long.mp4", segment_index=2).locator("input").click()
    second_tab.keyboard.press("Control+Enter")
    expect_element(first_tab, f"{third_segment_chips}.confirmed").to_have_count(2)
    assert export_ranges()[-2:] == [("a", "12.0", "24.0", "confirmed"), ("b", "24.0", "", "confirmed")]


def test_duplicates_view_omits_deleted_files_and_repeated_actions(tabs, client, video_directory, tmp_path):
    first_tab, second_tab = tabs
    repetition_pair = ".duplicate-pair:has-text('repetition')"
    identical_pair = ".duplicate-pair:has-text('Identical files')"
    first_tab.click("nav >> text=Duplicates")
    expect_element(first_tab, "h1").to_contain_text("with shared footage", timeout=120_000)
    expect_element(first_tab, f"{repetition_pair} figcaption span").to_have_text(
        ["repetition1 copy.mp4", "repetition1.mp4"]
    )
    expect_element(first_tab, f"{identical_pair} figcaption span").to_have_text(["clip5.mp4", "identical.mp4"])
    type_label(second_tab, "clip5.mp4", "a")
    (video_directory / "clip5.mp4").rename(tmp_path / "clip5.mp4")
    try:
        for tab in tabs:
            tab.reload()
        expect_element(first_tab, repetition_pair).to_have_count(1)
        expect_element(first_tab, f".duplicate-pair:has-text('clip5.mp4'), {identical_pair}").to_have_count(0)
        open_paused_player(second_tab, "identical.mp4")
        expect_element(second_tab, "#viewer figcaption").to_have_text("identical.mp4")
        expect_element(second_tab, ".card:has-text('clip5.mp4')").to_have_count(0)
        assert b"clip5" not in client.request("/api/labels.csv").content
    finally:
        (tmp_path / "clip5.mp4").rename(video_directory / "clip5.mp4")


def test_player_uses_index_times_for_nonzero_first_timestamp(tabs, client, label_store):
    tab, _ = tabs
    for name in FIRST_TIMESTAMPS:
        open_paused_player(tab, name)
        seek_player(tab, 3.02)
        assert read_displayed_time(tab.locator("#viewer video")) == pytest.approx(3, abs=0.05), name
        label_range(tab, 2, 4.5, "a")
    assert read_stored_ranges(label_store) == [(name, 2, 4.5, "a") for name in sorted(FIRST_TIMESTAMPS)]

    tab.goto(f"{client.origin}/#view=class&label=a&confirmed=true")
    expect_element(tab, "h1").to_have_text("a: 3 confirmed")
    tab.evaluate("() => document.addEventListener('playing', (event) => event.target.pause(), true)")
    for name in FIRST_TIMESTAMPS:  # A confirmed range opens at its start, like a search result.
        get_card(tab, name).click()
        wait_for_video(tab, "video.readyState > 1 && video.paused")
        assert read_displayed_time(tab.locator("#viewer video")) == pytest.approx(2, abs=0.5), name
        tab.get_by_label("Close").click()


def test_search_page_seeks_to_hits_for_nonzero_first_timestamp(browser, video_directory, tmp_path):
    hits = [Hit(str(video_directory / name), 1.0, 3.0, 5.0) for name in FIRST_TIMESTAMPS]
    save_search_page(hits, tmp_path / "hits.html")
    (tmp_path / "player.html").write_text("<video></video>")
    with browser.new_context() as context:
        results_page = context.new_page()
        player_page = context.new_page()
        results_page.goto((tmp_path / "hits.html").as_uri())
        wait_until(results_page, "[...document.querySelectorAll('video')].every((video) => video.readyState > 1)")
        for name, figure in zip(FIRST_TIMESTAMPS, results_page.locator("figure").all(), strict=True):
            assert read_displayed_time(figure.locator("video")) == pytest.approx(3, abs=0.1), name
            link = figure.locator("a").get_attribute("href")
            is_seekable = name != "at_100.mp4"
            assert ("#t=" in link) == is_seekable
            assert ("at its start" not in figure.inner_text()) == is_seekable
            if is_seekable:
                player_page.goto((tmp_path / "player.html").as_uri())
                player_page.locator("video").evaluate("(video, link) => (video.src = link)", link)
                wait_for_video(player_page, SEEK_FINISHED, selector="video")
                assert read_displayed_time(player_page.locator("video")) == pytest.approx(3, abs=0.1), name
