"""This module writes the guard's text to standard error without garbling a progress bar."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from syncguard.base.process import OWN_THREAD
from syncguard.reporting.console import PREFIX
from syncguard.reporting.text import printable, width_of, wrapped, writable

SILENT_S = 2.0
"""This is how many seconds the guard may keep the user waiting before it prints a progress
message."""


def write(text: str) -> None:
    """Write the text in one piece, so that ranks do not interleave. This never raises.

    tqdm's bars are taken down and drawn again below it. Their lock is left alone, since a thread
    that has it may be held by a check. Rich's bars intercept the stream themselves.
    """
    with suppress(Exception), ExitStack() as bars:
        with suppress(Exception):
            tqdm = sys.modules["tqdm"].tqdm
            bars.enter_context(tqdm.external_write_mode(file=sys.stderr, nolock=True))
        sys.stderr.write(writable(f"\n{text}\n", sys.stderr))
        sys.stderr.flush()


def width() -> int:
    """Return the columns of the terminal that the guard writes to, or 0 if it writes to a log."""
    return width_of(sys.stderr)


def tell(text: str) -> None:
    """Write one message under the guard's name."""
    write(wrapped(f"{PREFIX} {printable(text)}", width()))


@contextmanager
def announcing(text: str) -> Iterator[None]:
    """Print `text` if the block is still running after `SILENT_S` seconds."""
    timer = threading.Timer(SILENT_S, tell, [text])
    timer.name, timer.daemon = OWN_THREAD, True
    with suppress(RuntimeError):  # no thread can start once Python is exiting
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join(SILENT_S)
