"""Playwright helpers for testing the server's page."""

import contextlib

import pytest

POLL_INTERVAL_MS = 100
TIMEOUT_MS = 30_000


@contextlib.contextmanager
def open_page(browser_context, client):
    """Yields a tab on the server of `client`. A script error, an alert or a cross-origin request fails the test."""
    page = browser_context.new_page()
    unexpected_events = []

    def record_event(event):
        unexpected_events.append(event)

    def record_cross_origin_request(request):
        if client.origin not in request.url:
            unexpected_events.append(request.url)

    page.on("dialog", record_event)
    page.on("pageerror", record_event)
    page.on("request", record_cross_origin_request)
    page.goto(client.url)
    yield page
    assert unexpected_events == []


def expect_element(page, selector):
    """Returns Playwright's auto-retrying assertions for the elements that match `selector`."""
    return pytest.importorskip("playwright.sync_api").expect(page.locator(selector))


def wait_until(page, expression):
    """Polls a JavaScript `expression` until it is truthy.

    Playwright's `wait_for_function` evaluates a string, which the page's content security policy forbids.
    """
    for _ in range(TIMEOUT_MS // POLL_INTERVAL_MS):
        if page.evaluate(f"() => {expression}"):
            return
        page.wait_for_timeout(POLL_INTERVAL_MS)
    raise AssertionError(f"Timed out waiting for {expression}")


def wait_for_video(page, condition, selector="#viewer video"):
    """Waits until a JavaScript `condition` on `video`, the first element that matches `selector`, is truthy."""
    wait_until(page, f"{{ const video = document.querySelector('{selector}'); return video && ({condition}); }}")
