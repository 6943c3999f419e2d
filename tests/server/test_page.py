"""End-to-end tests of the server's page, in one Chromium tab."""

import shutil

import numpy as np
import pytest
from PIL import Image

from tcgl_jax import build_index, write_video
from tests.data_pipelines.media import encode_video
from tests.index.footage import FRAME_RATE, render_clouds
from tests.server.browser_helpers import expect_element, open_page, wait_for_video, wait_until
from tests.server.client import run_server

pytestmark = pytest.mark.slow

# A file name and a class name that need both HTML and URL escaping.
UNSAFE_NAME = "<img src=x onerror=alert(1)> #2 100%25"


@pytest.fixture(scope="module")
def shared_directory(tiny_overrides, tiny_hub_directory, tmp_path_factory):
    """Contains `videos`, their `index`, and `query.png`, which is a frame of `phone.mov`."""
    directory = tmp_path_factory.mktemp("page")
    video_directory = shutil.copytree(tiny_overrides["data.path"], directory / "videos")
    encode_video(video_directory / "long.avi", np.concatenate([render_clouds(1, 15), render_clouds(2, 15)]), "mpeg4")
    phone_frames = render_clouds(3, 5)
    encode_video(
        video_directory / "phone.mov", phone_frames, "libx265", codec_options={"x265-params": "log-level=none"}
    )
    Image.fromarray(phone_frames[50]).save(directory / "query.png")
    duplicate_frames = render_clouds(4, 8)
    write_video(video_directory / f"{UNSAFE_NAME}.mp4", duplicate_frames, FRAME_RATE)
    write_video(video_directory / "trimmed.mp4", duplicate_frames[3 * FRAME_RATE :], FRAME_RATE)
    build_index(video_directory, directory / "index", tiny_hub_directory / "siglip")
    return directory


@pytest.fixture
def client(shared_directory, tmp_path):
    """Serves a private copy of the index, with a token."""
    index_directory = shutil.copytree(shared_directory / "index", tmp_path / "index")
    with run_server(index_directory, "--token", "t" * 16) as client:
        yield client


@pytest.fixture
def page(browser, client):
    with browser.new_context() as context, open_page(context, client) as page:
        yield page


def test_page_supports_browsing_searching_and_playback(page, client, shared_directory):
    page.locator(".cluster").first.click()
    page.locator(".card").first.hover()
    wait_for_video(page, "video.currentTime > 0.1", selector=".card video")
    wait_until(page, "document.querySelector('.card img').naturalWidth")

    page.fill("#search-text", "<b>hop")
    page.keyboard.press("Enter")
    expect_element(page, "h1").to_have_text("“<b>hop”")
    page.locator(".card").first.click()
    wait_for_video(page, "video.currentTime > 0.1")
    expect_element(page, "#viewer .match").to_have_count(1)
    page.click("#search-similar")
    expect_element(page, "h1").to_have_text("More like this")

    page.set_input_files("#file-input", shared_directory / "query.png")
    expect_element(page, ".card >> nth=0").to_contain_text("phone.mov", timeout=30_000)
    page.locator(".card").first.click()
    wait_for_video(page, "video.videoWidth && video.currentTime > 0.1")
    page.get_by_label("Close").click()
    expect_element(page, "#viewer").to_be_hidden()

    page.goto(f"{client.origin}/#view=all")
    expect_element(page, "h1").to_have_text("All videos")
    page.mouse.wheel(0, 9000)
    expect_element(page, ".card").to_have_count(65)
    expect_element(page, f"text={UNSAFE_NAME}").to_have_count(1)

    # Playback starts at 10 s, and must continue into the transcoded clip that starts at 12 s.
    page.locator(".card", has_text="long.avi").nth(1).click()
    wait_until(page, "document.querySelector('.timeline input').valueAsNumber > 12.5")
    page.locator(".timeline input").fill("20")
    wait_until(page, "document.querySelector('.timeline input').valueAsNumber > 20.3")
    page.click("#set-range-end")
    page.fill("#range-form input", "clouds")
    page.keyboard.press("Enter")
    expect_element(page, ".chip.confirmed").to_have_count(1)


def test_page_supports_labeling_by_keyboard_and_mouse(page, client):
    page.click("nav >> text=Label")
    expect_element(page, ".card").to_have_count(24)
    for label_count, label in enumerate((UNSAFE_NAME, "b", "c"), start=1):
        page.keyboard.type(label)
        page.keyboard.press("Enter")
        expect_element(page, ".chip.confirmed").to_have_count(label_count)
    page.keyboard.press("2")
    expect_element(page, ".chip.confirmed:has-text('b✓')").to_have_count(2)
    page.keyboard.press("Control+z")
    expect_element(page, ".chip.confirmed").to_have_count(3)

    page.get_by_label("Edit c", exact=True).click()
    page.fill("#class-editor input", "B")
    page.keyboard.press("Enter")
    expect_element(page, "#classes a").to_have_text([UNSAFE_NAME, "b"])
    page.locator("#classes a").nth(1).click()
    expect_element(page, "h1").to_contain_text("suggested")
    page.locator(".card input").first.click()
    page.locator(".card").nth(2).click(modifiers=["Shift"])
    page.click("#accept-suggestions")
    expect_element(page, "#status").to_have_text("Saved 3 labels.")
    page.reload()
    expect_element(page, "#classes small >> nth=1").to_contain_text("5 +")
    with page.expect_download() as download:
        page.click("text=Export confirmed")
    assert download.value.path().read_text().count("confirmed") == 6

    client.process.kill()
    page.locator(".card").first.press("1")
    expect_element(page, "#status.error").to_contain_text("not responding")


def test_duplicate_pair_plays_in_sync_from_overlap(page):
    page.click("nav >> text=Duplicates")
    page.locator(".duplicate-pair", has_text="trimmed.mp4").click(timeout=120_000)
    expect_element(page, "#viewer figcaption").to_have_text([f"{UNSAFE_NAME}.mp4", "trimmed.mp4"])
    wait_until(page, "[...document.querySelectorAll('#viewer video')].every((video) => video.currentTime > 0.2)")
    original_time, trimmed_time = page.eval_on_selector_all(
        "#viewer video", "(videos) => videos.map((video) => video.currentTime)"
    )
    assert original_time - trimmed_time == pytest.approx(3, abs=1)
