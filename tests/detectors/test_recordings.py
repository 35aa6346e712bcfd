"""The analysis of order, over recordings that `python -m tests.recordings` made on an H200."""

from collections import Counter
from dataclasses import replace
from pathlib import PurePath

import pytest

from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.kernel_arguments import reader_for
from syncguard.detectors.recordings.suspects import find_suspects
from syncguard.detectors.recordings.timeline import Timeline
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

    suspects = find_suspects(recording)
    found = {
        (each.kind, file_of(each.late), file_of(each.early), each.is_reuse)
        for each in suspects.pairs
    }
    assert found == ({RACES[name]} if name in RACES else set())
    assert suspects.fits_history and all(each.is_proven for each in suspects.pairs)


def with_clock_error(recording, microseconds, drifts):
    """A drift is largest at the start of the history, and nothing at its end."""
    history = recording.memory
    end = history.events[-1].time

    def shifted(event):
        share = (end - event.time) / (end - history.since) if drifts else 1
        return event._replace(time=event.time + int(1000 * microseconds * share))

    return replace(recording, memory=history._replace(events=list(map(shifted, history.events))))


@pytest.mark.parametrize("error", [(10, False), (200, True), (-200, True)], ids=str)
@pytest.mark.parametrize("name", ["timm_prefetch_loader", "timm_prefetch_loader-fixed"])
def test_verdict_does_not_depend_on_the_allocators_clock(name, error):
    recording = recordings.load(recordings.FOLDER / f"{name}.json.xz")
    assert find_suspects(with_clock_error(recording, *error)) == find_suspects(recording)


def test_history_that_does_not_fit_proves_nothing():
    recording = recordings.load(recordings.FOLDER / "average_in_a_callback.json.xz")
    suspects = find_suspects(replace(recording, memory=recording.memory._replace(events=[])))
    assert suspects.pairs and not suspects.fits_history and not suspects.needs_layouts


def test_family_whose_layout_is_not_confirmed_proves_nothing():
    recording = recordings.load(recordings.FOLDER / "average_in_a_callback.json.xz")
    assert not find_suspects(
        replace(recording, misread_families=frozenset(["foreach"]))
    ).needs_layouts


def kernels_of_trl():
    recording = recordings.load(recordings.FOLDER / "trl_offloads_activations-fixed.json.xz")
    launches = (each for each in recording.entries if each.kind == Kind.KERNEL)
    return recording, [(recording.kernels[each.a], each) for each in launches]


def test_const_pointer_is_only_read_unless_it_is_an_output_too():
    kernel, entry = next(each for each in kernels_of_trl()[1] if "d_layer_norm_k" in each[0].name)
    *_, (source, _), _, _, _, _, (result, _) = kernel.parameters
    arguments = bytearray(entry.arguments)
    address = int.from_bytes(arguments[source : source + 8], "little")

    def writes():
        accesses = reader_for(kernel)(entry._replace(arguments=bytes(arguments)))
        return {each.start: each.writes for each in accesses}

    assert Counter(writes().values()) == {False: 3, None: 3} and writes()[address] is False
    arguments[result : result + 8] = address.to_bytes(8, "little")
    assert writes()[address] is None


@pytest.mark.parametrize("is_aliased", [False, True])
def test_gradient_added_to_itself_after_a_graph_is_overwritten(is_aliased):
    recording, kernels = kernels_of_trl()
    kernel, add = next(
        (kernel, entry)
        for kernel, entry in kernels
        if "CUDAFunctor_add" in kernel.name and entry.flags & Flag.AUTOGRAD and not entry.stack
    )
    if is_aliased:
        offset = kernel.parameters[2][0]
        add = add._replace(arguments=add.arguments[:offset] + add.arguments[offset:][:8] * 3)
    graph = add._replace(kind=Kind.OPAQUE, flags=add.flags | Flag.GRAPH)
    suspects = find_suspects(replace(recording, entries=[graph, add], memory=None), False)
    assert [each.kind for each in suspects.pairs] == ["gradient-overwritten"] * is_aliased
