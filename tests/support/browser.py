"""Runs a page in headless Chromium, with no network."""

import html
import json
import re
import shutil
import subprocess

import pytest

NO_NETWORK = ["unshare", "--map-root-user", "--net"]
MARKUP = "</script><img src=x onerror=alert(1)>{{ 1 }}"


def run_page(page, folder, *flags):
    """Opens the page's HTML, and returns the JSON that its script leaves in an `<output>` element."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    if not shutil.which("unshare") or subprocess.run([*NO_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("unshare is not permitted, and chromium would call out")
    (path := folder / "page.html").write_text(page)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={folder / 'profile'}", *flags]
    command = [*NO_NETWORK, browser, *flags, "--dump-dom", path.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    return json.loads(html.unescape(re.search("<output>(.*)</output>", document, re.DOTALL)[1]))
