"""The analysis of order, over recordings that `python -m tests.recordings` made on an H200."""

from pathlib import PurePath

import pytest

from syncguard.detectors.watching.ordering import find_suspects
from syncguard.detectors.watching.timeline import Timeline
from tests import recordings

RACES = {
    "average_in_a_callback": ("stream-race", "adam.py", "outside_the_step.py", False),
    "metric_reads_early": ("early-host-read", "outside_the_step.py", "host_accesses.py", False),
    "timm_prefetch_loader": ("stream-race", "harness.py", "loader.py", True),
    "torchao_offloads_the_optimizer": ("stream-race", "cpu_offload.py", "linear.py", False),
    "trl_offloads_activations": ("stream-race", "activation_offloading.py", "linear.py", True),
}
"""The kind, the files of the late and the early access, and whether memory changed hands."""
NAMES = sorted(each.name.removesuffix(".json.xz") for each in recordings.FOLDER.glob("*.json.xz"))


@pytest.mark.parametrize("name", sorted({*NAMES, *RACES}))
def test_recording_proves_its_race_and_a_correct_one_none(name):
    recording = recordings.load(recordings.FOLDER / f"{name}.json.xz")
    timeline = Timeline(recording, set())

    def file_of(index):
        return PurePath(timeline.stack(index)[0].file).name

    proven = {
        (each.kind, file_of(each.late), file_of(each.early), each.is_reuse)
        for each in find_suspects(recording)
        if each.is_proven
    }
    assert proven == ({RACES[name]} if name in RACES else set())
