"""What the progress markers say of a fault, with no breadcrumb and no second fault."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from syncguard.cli import main
from syncguard.cuda import neighbours
from syncguard.detectors.crashes import shared_memory
from syncguard.reporting.files import read_folder
from tests.cases import crashes
from tests.cases.base import Case
from tests.harness import (
    FRAMEWORKS,
    GUARDS,
    assert_silent,
    bugs,
    crash_recorder,
    digest,
    guarded,
    lines_of,
    marked_lines,
    run,
    seed,
    step_for,
)
from tests.processes import call, fork, in_crashing_process, in_new_process
from tests.variants import crossed, each, full

pytestmark = pytest.mark.gpu
NAMES = ["InTriton", "OnASideStream", "InACustomBackward", "InTorchsBackward", "InCompiledCode"]
NAMES += ["InAnExtension", "LongDocument", "BoxOfAnotherImage"]
LIBRARIES = {"LongDocument": "liger_kernel", "BoxOfAnotherImage": "torchvision"}
NO_RETRY = {"retry_timeout_s": None}


def case_named(name):
    """Importing the cases needs Triton, which a machine with no GPU may lack."""
    from tests.cases import faulting_kernels

    if name == "InAnExtension" and not shutil.which("nvcc"):
        pytest.skip("there is no nvcc")
    return getattr(faulting_kernels, name)


def crash(framework, case, options, steps=12):
    guard = GUARDS[framework](**options)
    with pytest.raises(RuntimeError):
        run(framework, case(), guard, steps=steps)
    (finding,) = [each for each in bugs(guard.report) if each.kind == "device-assert"]
    return finding


def assert_named(kind, finding):
    assert finding.batch_index == crashes.BAD_STEP, finding
    assert finding.evidence["kernel"].startswith(kind.kernel), finding
    assert finding.evidence["found_by"].startswith("progress markers"), finding
    assert marked_lines(kind) <= lines_of(finding), finding
    if finding.sites[0].function != "add_rows":  # the retry finds the line inside compiled code
        assert {(site.file, site.line) for site in finding.sites} == marked_lines(kind), finding


@pytest.mark.stalls
@crossed(name=NAMES, framework=FRAMEWORKS)
def test_kernel_and_lines_are_named_with_no_retry(name, framework):
    finding = in_crashing_process(crash, framework, kind := case_named(name), NO_RETRY)
    assert_named(kind, finding)
    assert f"failed on the GPU with {kind.fault}." in finding.message
    assert ("in compiled add_rows" in finding.sites[0].operation) == (name == "InCompiledCode")
    library = finding.sites[0].library
    assert (library and library.package) == LIBRARIES.get(name)


@pytest.mark.stalls
@each("options", [NO_RETRY, {}], quick=[NO_RETRY])
def test_fault_in_a_cuda_graph_gets_the_line_that_replays_it(options):
    kind = case_named("InAGraph")
    assert_named(kind, in_crashing_process(crash, "ignite", kind, options))


@pytest.mark.stalls
@each("name", NAMES, quick=["LongDocument", "InTriton"])
def test_retry_adds_to_the_finding_and_does_not_fault_again(name):
    finding = in_crashing_process(crash, "ignite", kind := case_named(name), {})
    assert_named(kind, finding)
    if kind.fault == "an assert":  # the retry stops at the bad value
        assert finding.evidence["bad_value"] == kind.bad_label, finding
    else:
        (tried,) = finding.evidence["tried"][1:]
        assert tried.endswith("it stopped short of the fault"), finding
        assert finding.evidence["operands"], finding
    assert ("pass 2^31" in finding.fix) == (name == "LongDocument"), finding
    if name in ("InTriton", "OnASideStream"):
        assert "far outside" in finding.fix, finding
        assert finding.evidence["batch_place"] == "batch[1][5]", finding


def weights_of_the_twin(kind, is_guarded):
    seed()
    case = kind(fixed=True)
    if is_guarded:
        assert_silent(guarded("ignite", case, steps=12))
    else:
        run("ignite", case, None, steps=12)
    return digest(case.head.state_dict())


@each("name", [*NAMES[:5], "InAGraph"], quick=["OnASideStream"])
def test_twin_is_silent_and_unchanged(name):
    kind = case_named(name)
    assert weights_of_the_twin(kind, True) == weights_of_the_twin(kind, False)


@pytest.mark.stalls
@each("name", NAMES[5:], quick=[])
def test_twin_with_a_librarys_kernel_is_silent_and_unchanged(name):
    kind = case_named(name)
    with_guard, without = (
        in_crashing_process(weights_of_the_twin, kind, on) for on in (True, False)
    )
    assert with_guard == without


def many_kernels_late():
    class Late(case_named("InTriton")):
        def build(self):
            self.columns = torch.zeros(256, 1, dtype=torch.long, device="cuda")

        def host_batch(self, step):
            return super().host_batch(crashes.BAD_STEP if step == 50 else 0)

        def forward(self, batch):
            torch.cuda._sleep(20_000_000)
            for _ in range(100):
                batch[0].gather(1, self.columns)
            return super().forward(batch)

    options = {"breadcrumbs": False, "budget": 0.08, "disable": ["replays"]}
    return crash("ignite", Late, NO_RETRY | options, steps=60)


@pytest.mark.stalls
def test_thinned_markers_never_name_an_innocent_line():
    finding = in_crashing_process(many_kernels_late)
    roles = {"candidate"} if "most likely" in finding.message else {"failed"}
    assert finding.batch_index == 50 and {site.role for site in finding.sites} == roles, finding
    assert marked_lines(case_named("InTriton")) <= lines_of(finding), finding


def test_first_step_and_checks_do_not_thin_the_markers():
    class Slow(Case):
        def forward(self, batch):
            torch.cuda._sleep(60_000_000)
            return super().forward(batch)

    report = run("ignite", Slow(), GUARDS["ignite"](), steps=26)
    assert report.checks == 3 and "progress markers" not in report._coverage.thinned, report


PLAIN_LOOP = """
import torch
from tests.cases.faulting_kernels import InACustomBackward
model = InACustomBackward().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for inputs, ids in torch.utils.data.DataLoader(list(model.batches(12)), batch_size=None):
    model((inputs.cuda(), ids.cuda())).backward()
    optimizer.step()
"""


@pytest.mark.stalls
def test_unchanged_plain_loop_gets_its_kernel():
    Path("train.py").write_text(PLAIN_LOOP)
    done = call(sys.executable, "-m", "syncguard", "run", "train.py")
    assert done.returncode, done.stderr
    assert_named(case_named("InACustomBackward"), read_folder("syncguard_logs").findings[-1])


def killed_before_python_knows(is_fixed):
    class Killed(case_named("InACustomBackward")):
        def host_batch(self, step):
            if step == crashes.BAD_STEP + 1:  # as NCCL's watchdog would end it
                with contextlib.suppress(RuntimeError):
                    torch.cuda.synchronize()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().host_batch(step)

    case, guard = Killed(fixed=is_fixed), GUARDS["plain"]()
    inner = step_for(case)

    def step(batch):
        with contextlib.suppress(RuntimeError):
            inner(batch)

    with guard:
        list(map(guard.wrap(step), case.batches(12)))


@pytest.mark.stalls
@pytest.mark.parametrize("is_fixed", [False, full(True)])
def test_report_names_the_kernel_of_a_killed_process(is_fixed, capsys):
    with pytest.raises(EOFError):
        in_crashing_process(killed_before_python_knows, is_fixed)
    assert main(["report", "syncguard_logs"]) == (not is_fixed)
    printed = capsys.readouterr().out
    assert ("The kernel copy_rows" in printed) != is_fixed, printed
    if not is_fixed:
        lines = marked_lines(case_named("InACustomBackward"))
        assert all(f"faulting_kernels.py:{line}" in printed for _, line in lines), printed


def backward_in_a_fork_after_evaluating(builds_a_graph):
    case = Case().cuda()
    optimizer = torch.optim.SGD(case.parameters(), 0.1)

    def evaluate(batch):
        with torch.set_grad_enabled(builds_a_graph):
            loss = case([tensor.cuda() for tensor in batch])
        return loss.item(), optimizer.param_groups[0]["lr"]

    with GUARDS["plain"]() as guard:
        list(map(guard.wrap(evaluate), case.batches(24)))
    assert_silent(guard.report)
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: torch.ones((), requires_grad=True).neg().backward()
    )
    worker.start()
    worker.join()
    return worker.exitcode


@each("builds_a_graph", [False, True], quick=[False])
def test_job_with_no_backward_pass_can_still_fork_one(builds_a_graph):
    assert in_new_process(backward_in_a_fork_after_evaluating, builds_a_graph) == 0


def graph_and_files():
    values, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph(keep_graph=True)
    ids = torch.arange(8, device="cuda")
    with GUARDS["plain"](every_n_steps=1000) as guard:
        guard.wrap(lambda: values[ids])()
        markers = crash_recorder(guard).markers
        before = markers.log.header.launches
        with torch.cuda.graph(graph):
            values[ids] += 1
        logged_in_capture = markers.log.header.launches - before
        graph.replay()
        assert Path(markers.path).parent == Path(shared_memory.SHARED_FOLDER)
    return logged_in_capture, values.tolist(), Path(markers.path).exists()


def test_capture_gets_no_marker_and_the_log_is_freed():
    logged, values, is_left = in_new_process(graph_and_files)
    assert logged <= 2 and values == [2] * 8 and not is_left  # a capture first fills its seeds


def compute(until):
    values = torch.ones(4096, 4096, device="cuda")
    Path("computing").touch()
    while not Path(until).exists():
        (values @ values).sum().item()


@pytest.mark.alone
def test_other_process_is_noticed_only_while_it_computes():
    torch.ones(1, device="cuda").item()
    other = fork(compute, "done")
    try:
        while not Path("computing").exists() and other.is_alive():
            time.sleep(0.1)
        time.sleep(1)
        assert neighbours.are_computing(0)
    finally:
        Path("done").touch()
        other.join()
    assert not neighbours.are_computing(0)
