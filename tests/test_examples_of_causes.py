"""The examples of results that differ with no race, which need no GPU."""

import pytest

from tests.test_examples import example


@pytest.mark.parametrize(
    ("name", "kind", "source"),
    [
        ("varying_results", "nondeterministic", "default_rng(self.generator)"),
        ("padded_rows", "uninitialized-read", "rows.new_empty(shape)"),
    ],
)
def test_example_names_its_line_and_its_twin_is_silent(name, kind, source):
    done, twin = (example(name, *flags, device="cpu") for flags in ([], ["--fixed"]))
    assert not (done.returncode or twin.returncode), (done.stderr, twin.stderr)
    assert f"[syncguard] {kind}" in done.stderr and source in done.stderr, done.stderr
    assert kind not in twin.stderr, twin.stderr
