"""This package has the built-in detectors, and `built_in` is the one list of them."""

from syncguard.detectors.causes.nondeterminism import NondeterminismAnalysis
from syncguard.detectors.causes.recomputation import RecomputationAnalysis
from syncguard.detectors.causes.uninitialized import UninitializedAnalysis
from syncguard.detectors.crashes.detector import CrashDetector
from syncguard.detectors.dataloader import LoaderDetector
from syncguard.detectors.drift.detector import DriftDetector
from syncguard.detectors.hangs import HangDetector
from syncguard.detectors.host_syncs.detector import HostSyncDetector
from syncguard.detectors.journaling.detector import JournalKeeper
from syncguard.detectors.non_finite.detector import NonFiniteDetector
from syncguard.detectors.races.accumulation import OptimizerStepFinder
from syncguard.detectors.races.detector import RaceDetector
from syncguard.detectors.ranks.detector import RankDetector
from syncguard.detectors.recordings.detector import RecordingDetector
from syncguard.runtime.detector import Detector


def built_in() -> list[Detector]:
    """Return new detectors, in the order in which they are called."""
    observers = [
        HangDetector(),
        RankDetector(),
        LoaderDetector(),
        NonFiniteDetector(),
        CrashDetector(),
        JournalKeeper(),
        DriftDetector(),
    ]
    analyses = [
        RaceDetector(),
        HostSyncDetector(),
        UninitializedAnalysis(),
        RecomputationAnalysis(),
        NondeterminismAnalysis(),
    ]
    return [*observers, RecordingDetector(), OptimizerStepFinder(), *analyses]
