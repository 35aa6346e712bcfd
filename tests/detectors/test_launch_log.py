"""What is concluded from a launch log. One is a killed job's, and the others are made here."""

import gzip
import json
import socket
import struct
from pathlib import Path

import pytest
import torch

from syncguard.base import stacks
from syncguard.cli import main
from syncguard.cuda import kernel_names
from syncguard.detectors.crashes import (
    culprits,
    launch_log,
    messages,
    postmortem,
    ring_buffer,
    shared_memory,
)
from syncguard.detectors.crashes.launch_log import MARKED, Entry, Header, LaunchLog
from syncguard.retry.launcher import Retry
from syncguard.retry.subject import Subject
from syncguard.runtime.recent.samples import Samples

KILLED = Path(__file__).parents[1] / "format1" / "killed"
ILLEGAL, ASSERT, IN_ANOTHER_SPACE = 700, 710, 717
ADD = "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_15CUDAFunctor_addIfEEEEviT0_"
GATHER = "_ZN2at6native24vectorized_gather_kernelILi16ElEEvPcS2_PT0_illllb"
ERRORS = {ILLEGAL: "an illegal memory access", ASSERT: "device-side assert triggered"}


def leave_killed_job(folder, monkeypatch, has_failed=True):
    """An H100 ran `InACustomBackward` of tests/cases/faulting_kernels.py, until SIGKILL came."""
    monkeypatch.setattr(shared_memory, "SHARED_FOLDER", str(folder))
    names = {name: f"{shared_memory.PREFIX}{name}" for name in ("ring", "launches")}
    for name, file in names.items():
        memory = bytearray(gzip.decompress((KILLED / f"{name}.gz").read_bytes()))
        if name == "launches" and not has_failed:
            launch_log.HEADER.pack_into(memory, 0, *LaunchLog(memory).header._replace(error=0))
        (folder / file).write_bytes(memory)
    process = {"format": 1, "host": socket.gethostname(), "pid": 2**22 + 1, "rank": 0}
    (folder / "running-rank0-0.json").write_text(json.dumps(process | names))


def test_stored_log_names_the_backward_kernel_and_its_forward_line(tmp_path, monkeypatch, capsys):
    leave_killed_job(tmp_path, monkeypatch)
    assert main(["report", str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    assert "at step 7 (train, batch 7, rank 0)" in printed
    assert "The kernel copy_rows launched at faulting_kernels.py:68 failed on the GPU" in printed
    assert (
        "with an illegal memory access" in printed
        and "faulting_kernels.py:74 in forward" in printed
    )


def test_job_that_was_only_killed_gets_no_finding(tmp_path, monkeypatch):
    leave_killed_job(tmp_path, monkeypatch, has_failed=False)
    (killed,) = postmortem.examine(tmp_path)
    assert killed.finding is None and "as far as copy_rows" in killed.note
    killed.remove()
    assert not list(tmp_path.iterdir())


def marked(launches, reached, error=ILLEGAL, first=1):
    """Each launch is a name, a line of train.py, a stream and whether it has a marker."""
    memory, end = bytearray(launch_log.SIZE), [1]

    def stored(data):
        start, end[0] = end[0], end[0] + 4 + len(data)
        struct.pack_into(f"<I{len(data)}s", memory, launch_log.TEXT_AT + start, len(data), data)
        return start

    for number, (name, line, stream, is_marked) in enumerate(launches, 1):
        file, function = stored("/données/train.py".encode("latin-1")), stored(b"step")
        stack = stored(struct.pack("<I", stored(struct.pack("<i4I", line, 1, file, 1, function))))
        entry = Entry(number, 1, 1, stored(name.encode()), stack, 0, 0, stream, is_marked * MARKED)
        launch_log.ENTRY.pack_into(memory, launch_log.ENTRIES_AT + number * 40, *entry)
    header = Header(first=first, launches=len(launches), error=error)
    launch_log.HEADER.pack_into(memory, 0, *header)
    struct.pack_into(f"<{len(reached)}Q", memory, launch_log.HEADER.size, *reached)
    ring = ring_buffer.Ring(bytearray(ring_buffer.SIZE), new=True)
    ring.start_step(1, "train", 0, 0)
    return culprits.marked(LaunchLog(memory), ring)


def finding_for(launches, reached, error=ILLEGAL, retry=None, subject=None, **options):
    known = None, retry or Retry(), (), marked(launches, reached, error, **options)
    return messages.crash_finding(subject or Subject(None), *known, error=ERRORS[error])


def places(finding):
    return [(site.role, site.line) for site in finding.sites]


ONE_STREAM = [(ADD, 1, 0, True), ("scan", 2, 0, True), (ADD, 3, 0, True), (ADD, 4, 0, False)]


def test_kernel_between_two_markers_is_named():
    finding = finding_for(ONE_STREAM, [4])
    assert places(finding) == [("failed", 2)] and finding.sites[0].file == "/données/train.py"
    assert finding.message.startswith("The kernel scan launched at train.py:2 failed")
    assert "markers" not in finding.evidence


def test_address_in_another_space_is_an_illegal_access():
    log = bytearray(launch_log.SIZE)
    launch_log.HEADER.pack_into(log, 0, *Header(error=IN_ANOTHER_SPACE))
    finding = messages.crash_finding(Subject(None), None, Retry(), error=LaunchLog(log).error)
    assert finding.message == "The GPU failed with an illegal memory access in a step."


def test_kernel_that_has_ended_is_not_blamed():
    finding = finding_for(ONE_STREAM, [6])
    assert places(finding) == [("candidate", 3), ("candidate", 4)]
    assert finding.message.endswith("most likely in one of these 2 kernels.")


@pytest.mark.parametrize(("reached", "first"), [(0, 1), (4, 5)])
def test_nothing_is_named_before_the_first_marker_or_across_a_gap(reached, first):
    assert not finding_for(ONE_STREAM, [reached], first=first).sites


@pytest.mark.parametrize("error", [ILLEGAL, ASSERT])
def test_ordinary_neighbours_leave_doubt(error):
    finding = finding_for(
        [(ADD, 1, 0, True), (GATHER, 2, 0, False), (ADD, 3, 0, False)], [2], error
    )
    assert places(finding) == [("candidate", 2)]
    assert "2 ordinary kernels" in finding.evidence["markers"]


@pytest.mark.parametrize(
    ("reached", "expected"),
    [
        ([3, 4], [("failed", 2)]),
        ([2, 0], [("failed", 1)]),
        ([2, 4], [("candidate", 1), ("candidate", 2)]),
    ],
)
def test_two_streams(reached, expected):
    finding = finding_for([("scan", 1, 0, True), ("sort", 2, 1, True)], reached)
    assert sorted(places(finding)) == expected


def test_many_candidates_are_not_listed():
    finding = finding_for([(ADD, line, 0, line == 1) for line in range(1, 30)], [2])
    assert not finding.sites
    assert (
        finding.evidence["markers"] == "It was one of 29 kernels, from train.py:1 to train.py:29."
    )


@pytest.mark.parametrize("line", [2, 9])
def test_retry_gives_its_tensors_only_to_the_same_line(line):
    place = {"stack": [["/données/train.py", line, "step"]], "source": ""}
    stopped = place | {"operands": [["rows", "bfloat16", [560_000, 4096], 560_000 * 4096 - 1]]}
    finding = finding_for(ONE_STREAM, [4], retry=Retry(at_the_culprit=stopped))
    assert places(finding) == [("failed", 2)] and finding.evidence["found_by"] == "progress markers"
    assert ("Offsets into rows pass 2^31" in finding.fix) == (line == 2)


TABLE, IDS = ["table", "float32", [10, 8], 79], ["ids", "int64", [4], 3]
SAMPLES = Samples(0, [40, 41, 42, 43], None, is_in_order=True)


def finding_with_ids(ids, operands=(TABLE, IDS), error=ILLEGAL):
    stopped = {"stack": [["/données/train.py", 2, "step"]], "source": "", "operands": operands}
    subject = Subject(None, {"x": torch.zeros(4, 8), "ids": torch.tensor(ids)}, SAMPLES)
    return finding_for(ONE_STREAM, [4], error, Retry(at_the_culprit=stopped), subject)


@pytest.mark.parametrize("far", [2**30, -(2**63)])
def test_index_far_outside_the_tensors_gets_its_sample(far):
    finding = finding_with_ids([3, -1, far, 9])
    assert finding.fix.startswith(f"The batch holds {far:,}, which is far outside")
    assert finding.evidence["batch_place"] == "batch['ids'][2]"
    assert finding.evidence["dataset_indices"] == [42] and "bad_value" not in finding.evidence


@pytest.mark.parametrize(
    ("ids", "options"),
    [
        ([3, 1, 2, 9], {}),
        ([2**40, 2**50, 2**45, 0], {}),
        ([3, 1, 2**30, 500], {}),
        ([3, 1, 2**30, 9, 0], {}),
        ([3, 1, 2**30, 9], {"operands": [IDS]}),
        ([3, 1, 2**30, 9], {"error": ASSERT}),
    ],
    ids=["valid", "hashes", "spread out", "another shape", "no table", "an assert"],
)
def test_other_values_are_not_blamed(ids, options):
    finding = finding_with_ids(ids, **options)
    assert finding.evidence["operands"] and not finding.fix
    assert "batch_place" not in finding.evidence


@pytest.mark.parametrize(("line", "found_by"), [(2, "progress markers; confirmed by "), (9, "")])
def test_retrys_bad_value_stands_wherever_it_is_found(line, found_by):
    fault = {"stack": [["/données/train.py", line, "step"]], "source": "", "operator": "gather"}
    fault |= {"noun": "index", "bad_value": 5, "low": 0, "high": 4}
    finding = finding_for(ONE_STREAM, [4], ASSERT, Retry(fault=fault, how="a retry"))
    assert places(finding) == [("failed", line)] and finding.evidence["bad_value"] == 5
    assert finding.evidence["found_by"] == f"{found_by}a retry"


@pytest.mark.parametrize(
    ("symbol", "name", "is_suspect"),
    [
        (ADD, "vectorized_elementwise_kernel", False),
        (GATHER, "vectorized_gather_kernel", True),
        ("triton_poi_fused_add_relu_0", "triton_poi_fused_add_relu_0", False),
        ("triton_poi_fused_embedding_0", "triton_poi_fused_embedding_0", True),
        ("triton_", "triton_", True),
        ("ncclDevKernel_AllGather_RING_LL", "ncclDevKernel_AllGather_RING_LL", False),
        ("_ZN12_GLOBAL__N_18clear_atIfEEvPcPl", "clear_at", True),
        ("f", "f", True),
    ],
)
def test_kernels_names(symbol, name, is_suspect):
    assert (kernel_names.short(symbol), kernel_names.is_suspect(symbol)) == (name, is_suspect)


@torch.library.custom_op("markers::noted", mutates_args=())
def noted(values: torch.Tensor) -> torch.Tensor:
    frames = stacks.capture()
    STACKS.append(frames[[frame.function for frame in frames].index("noted") + 1 :])
    return values.clone()


noted.register_fake(torch.empty_like)
STACKS = []


def test_launch_in_compiled_code_gets_the_function_and_the_line_that_calls_it():
    def inner(values):
        return noted(values)

    compiled = torch.compile(inner, backend="aot_eager")
    compiled(torch.ones(1))
    inner(torch.ones(1))
    sites = [culprits.site_of("", launch_log.Launch("scan", 1, 1, stack)) for stack in STACKS]
    assert [(site.source, site.operation) for site in sites] == [
        ("compiled(torch.ones(1))", "scan, in compiled inner"),
        ("return noted(values)", "scan"),
    ]
