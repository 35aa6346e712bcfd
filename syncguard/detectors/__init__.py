"""The detectors. Each is listed once, here."""

from syncguard.detectors.crashes.detector import CrashDetector
from syncguard.detectors.dataloader.detector import LoaderDetector
from syncguard.detectors.hangs import HangDetector
from syncguard.detectors.host_syncs.detector import HostSyncDetector
from syncguard.detectors.races.detector import RaceDetector
from syncguard.runtime.detector import Detector


def built_in() -> list[Detector]:
    """In the order in which they are called. A probe must see a batch before its backup is made."""
    return [HangDetector(), LoaderDetector(), CrashDetector(), RaceDetector(), HostSyncDetector()]
