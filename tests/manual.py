"""Reads the manual, so that tests can hold what it shows against what the guard prints."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shown_findings(pages):
    return [block for page in pages for block in blocks(page, "text") if "[syncguard]" in block]


def assert_as_shown(kind, printed):
    """Assert that each line of the manual's finding was printed, but for numbers and spacing."""

    def masked(text):
        return re.sub(r"\d[\d.]*", "0", " ".join(text.removesuffix("...").split()))

    findings = shown_findings((ROOT / "docs").glob("*.md"))
    (shown,) = (block for block in findings if block.startswith(f"[syncguard] {kind}"))
    missing = [line for line in shown.splitlines() if masked(line) not in masked(printed)]
    assert not missing, printed
