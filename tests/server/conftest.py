"""Fixtures for the browser tests."""

import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    playwright_api = pytest.importorskip("playwright.sync_api")
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("chromium is not installed")
    with playwright_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=["--allow-file-access-from-files"])
