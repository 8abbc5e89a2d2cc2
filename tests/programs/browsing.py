"""What the browse_* programs share: Debian's Chromium, and logging in. Their one argument is JSON."""

import json
import shutil
import sys
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

FACTS = json.loads(sys.argv[1])
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "chromium is not installed: run scripts/install-packages test"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def window(browser, **options):
    """A window with cookies of its own."""
    context = browser.new_context(base_url=FACTS["url"], **options)
    context.set_default_timeout(PATIENCE_MS)
    return context


def log_in(page, role):
    """By the keyboard alone, on the login page."""
    expect(page.get_by_label("Role")).to_be_focused()
    page.keyboard.type(role)
    page.keyboard.press("Tab")
    page.keyboard.insert_text(FACTS["password"])
    with page.expect_navigation():
        page.keyboard.press("Enter")
