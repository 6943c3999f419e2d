import shutil
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest

from tcgl_jax import cli

# Names that need escaping in HTML or in a URL.
FILE_NAMES = ["<img src=x onerror=alert(1)>.mp4", "take #2 100%25.avi", 'l\'été "à" Noël?.mkv']


@pytest.mark.slow
def test_search_page_escapes_file_names_and_plays_in_chromium(tiny_overrides, pretrained_run, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("chromium is not installed")
    video_directory = tmp_path / "my <b>videos #1"
    video_directory.mkdir()
    for name, source_path in zip(FILE_NAMES, sorted(tiny_overrides["data.path"].glob("bob/*")), strict=False):
        shutil.copy(source_path, video_directory / name)
    index_directory = tmp_path / "index"
    page_path = tmp_path / "hits.html"
    query_path = video_directory / FILE_NAMES[0]
    cli.main(["index", str(video_directory), "--encoder", str(pretrained_run), "--out", str(index_directory)])
    cli.main(["search", str(index_directory), str(query_path), "--html", str(page_path)])

    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium_path).new_page()
        unexpected_events = []
        for event_name in ("dialog", "pageerror", "console", "requestfailed"):
            page.on(event_name, lambda event: unexpected_events.append(event))
        page.goto(page_path.as_uri())
        assert sorted(page.locator("a").all_inner_texts()) == sorted(FILE_NAMES)
        assert page.locator("h1").inner_text() == f"Videos like {query_path}"
        urls = page.eval_on_selector_all("a", "links => links.map(link => link.href)")
        assert {Path(url2pathname(urlparse(url).path)) for url in urls} == set(video_directory.iterdir())
        page.eval_on_selector_all("video", "videos => Promise.all(videos.map(video => video.play()))")
        page.wait_for_timeout(1000)
        assert page.eval_on_selector_all("video", "videos => videos.map(video => video.played.length)") == [1, 1, 1]
        assert page.eval_on_selector("video", "video => video.duration") == pytest.approx(2.9, abs=0.1)
        assert page.locator("img").count() == 0
        assert unexpected_events == []
