"""Records of every kind, as input for the renderers. The numbers are not measurements."""

from dataclasses import replace

from syncguard.findings import Finding, Frame, Site
from syncguard.report import Coverage, Report
from syncguard.reporting.reporter import Reporter

SCRIPT = "/project/distill.py"
LIBRARY_FILE = "/env/lib/python3.11/site-packages/transformers/attention.py"

LATE = Site(
    "late",
    SCRIPT,
    88,
    "training_step",
    stack=(Frame(SCRIPT, 88, "training_step"), Frame(SCRIPT, 140, "main")),
    source="target = self.teacher(ids)",
    operation="aten.addmm",
    lane="side stream 1",
)
OVERTOOK = Site(
    "overtook",
    SCRIPT,
    93,
    "training_step",
    source="loss = kl_div(logits, target)",
    lane="default stream",
)

RACE = Finding(
    kind="stream-race",
    step=12,
    batch_index=3,
    message="The default stream uses a result before side stream 1 has written it.",
    fix="Before line 93:\n  torch.cuda.current_stream().wait_stream(side)",
    sites=(LATE, OVERTOOK),
    evidence={
        "replays": [
            {"name": "synchronized", "wrong": 0, "runs": 3, "value": 2.25},
            {"name": "side stream 1 delayed", "wrong": 3, "runs": 3, "value": 9.5},
        ],
        "value_name": "loss",
        "values": ["loss", "head.weight.grad"],
        "value_count": 5,
        "without_delay": False,
        "delay_ms": 10.0,
        "method": "launches",
    },
)
EARLY_READ = Finding(
    kind="early-host-read",
    step=40,
    message="The host reads a tensor before its copy from the GPU has ended.",
    fix="Remove non_blocking=True.",
    sites=(
        replace(
            LATE,
            role="copied",
            line=7,
            source='same = (a == b).to("cpu", non_blocking=True)',
            operation="aten._to_copy",
            lane="default stream",
        ),
        replace(OVERTOOK, role="read", line=8, source="if same:", lane="host"),
    ),
    evidence={"without_delay": True},
)
OVERWRITTEN = Finding(
    kind="batch-overwritten",
    message="The batch changed while the step was using it.",
    fix="",
    evidence={"field": "batch[0]", "replays": [{"name": "probe", "wrong": 2, "runs": 2}]},
)
ASSERT = Finding(
    kind="device-assert",
    step=700,
    message="Index 50 is out of range for an embedding.",
    fix="Resize the embedding.",
    sites=(Site("failed", SCRIPT, 61, "forward", source="x = self.embed(ids)"),),
    evidence={
        "bad_value": 50,
        "valid_range": "0 to 49",
        "batch_place": "batch['ids'][3, 5]",
        "found_by": "its breadcrumb",
        "tried": ["breadcrumbs", "a retry"],
        "batch_file": "logs/batch.pt",
        "error": "CUDA error: device-side assert triggered",
        "notes": ["This process can no longer use the GPU."],
    },
)
HANG = Finding(
    kind="hang",
    message="No step has ended for a while.",
    fix="",
    evidence={
        "threads": {"MainThread": 'File "a.py", line 1, in step\n  work.wait()\n'},
        "gpu_busy": False,
        "seconds": 600.0,
    },
)
OWN_SYNC = Finding(
    kind="host-sync",
    message="The CPU waits for the GPU here.",
    fix="Keep the flag on the GPU.",
    sites=(Site("waits", SCRIPT, 74, "training_step", source="if loss.isnan():"),),
    evidence={
        "count": 1,
        "wait_ms": 14.2,
        "cause": "`if` needs the value",
        "library": "",
        "verdict": "no race within this step",
    },
)
HIDING_SYNC = replace(
    OWN_SYNC,
    fix="",
    sites=(Site("waits", SCRIPT, 90, "log_step", source="print(target)"), LATE, OVERTOOK),
    evidence={"count": 1, "wait_ms": 0.3, "cause": "printing", "verdict": "hides a race"},
)
LIBRARY_SYNC = replace(
    OWN_SYNC,
    fix="",
    sites=(
        Site(
            "waits",
            LIBRARY_FILE,
            20,
            "unpad",
            stack=(Frame(LIBRARY_FILE, 20, "unpad"), Frame(SCRIPT, 61, "forward")),
        ),
    ),
    evidence={
        "count": 28,
        "wait_ms": 31.0,
        "cause": "the size depends on the data",
        "library": "transformers",
        "library_function": "unpad",
        "verdict": "not tested",
    },
)
BUGS = [RACE, EARLY_READ, OVERWRITTEN, ASSERT, HANG]
SYNCS = [HIDING_SYNC, LIBRARY_SYNC, OWN_SYNC]
ALL = BUGS + SYNCS


def checked_report(findings=(), checks=4, **coverage):
    coverage = Coverage(**{"steps": 100, "methods": ["launches"], **coverage})
    return Report(list(findings), checks=checks, cuda_checked=True, _coverage=coverage)


def store(dirpath, findings=(), report=None, rank=0, ignore=()):
    """Write one run's files as a guard does, and return its reporter."""
    reporter = Reporter(report or checked_report(), ignore)
    reporter.open(dirpath, rank=rank)
    reporter.publish([replace(finding, rank=rank) for finding in findings], 0, quiet=True)
    reporter.close(0, quiet=True)
    return reporter
