"""Opens a page in real Chromium."""

import contextlib
import os
import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

# Chromium's own background requests must not leave this machine.
FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


@contextlib.contextmanager
def opened(url, width=1500):
    """Gives the page, and what it has asked for and complained of."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=60_000)
    seen = SimpleNamespace(requests=[], errors=[])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        page = browser.new_page(viewport={"width": width, "height": 900})
        page.set_default_timeout(60_000)
        page.on("request", lambda request: seen.requests.append(request.url))
        page.on("pageerror", seen.errors.append)
        page.on("console", lambda line: line.type == "error" and seen.errors.append(line.text))
        page.goto(url)
        yield page, seen
        browser.close()
