"""`syncguard run`, on scripts that have no guard in them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from functools import partial
from pathlib import Path

import pytest

from syncguard.cli import main
from syncguard.launch import hooks
from syncguard.options import FLAGS_VARIABLE
from syncguard.reporting.files import read_folder
from tests import gpu_lock
from tests.expectations import needs_flight_recorder
from tests.harness import bugs, lines_of
from tests.processes import call, forked_python
from tests.ranks import free_port
from tests.variants import full

RUN = [sys.executable, "-m", "syncguard", "run"]
SCRIPTS = Path(__file__).parent / "cases" / "scripts"


def write(code, name="train.py"):
    Path(name).write_text(textwrap.dedent(code))
    return name


def launched(*arguments, **environment):
    """The command is forked, and the program that it becomes starts cold."""
    return forked_python(*RUN[1:], *arguments, **environment)


def hooked(*arguments, **flags):
    """Forks the program, with the hooks and the variables that the command would give it."""
    environment = {"SYNCGUARD": "on", FLAGS_VARIABLE: json.dumps(flags)}
    return forked_python(*arguments, before=partial(hooks.install, None), **environment)


def summaries(folder="."):
    return [json.loads(path.read_text()) for path in Path(folder).rglob("summary-*.json")]


@pytest.mark.parametrize(
    "program", [full(["train.py"]), ["-m", "train"], full([sys.executable, "train.py"])]
)
def test_arguments_input_output_and_exit_code_pass_through(program):
    write("""
        import sys
        print(sys.argv, __name__, sys.path[0], input(), "torch" in sys.modules)
        print("to stderr", file=sys.stderr)
        sys.exit(7)
    """)
    arguments = ["--budget", "x", "-m", "--", "--help", "", "two words"]
    guarded = call(*RUN, "--budget", "0.5", *program, *arguments, stdin="typed")
    plain = call(sys.executable, *program[sys.executable in program :], *arguments, stdin="typed")
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (7, plain.stdout, plain.stderr)
    assert not Path("syncguard_logs").exists()


LOOP = """
    import sys, time, torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for index, batch in enumerate({batches}):
        model(batch).sum().backward()
        optimizer.step()
        if index == 3:
            {then}
"""
LOADER = (
    "torch.utils.data.DataLoader(torch.ones(6, 2), num_workers=1, multiprocessing_context='fork')"
)


@pytest.mark.parametrize("number", [full(signal.SIGTERM), signal.SIGINT])
def test_signal_ends_the_script_as_it_would(number):
    # Python handles a signal that comes just before a sleep only once that sleep is over.
    then = "print(flush=True); [time.sleep(0.1) for _ in range(990)]"
    script = write(LOOP.format(batches="torch.ones(6, 2)", then=then))
    with subprocess.Popen([*RUN, script], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(number)
        assert job.wait(60) == -number


def test_traceback_is_the_scripts_own():
    script = write(LOOP.format(batches=LOADER, then="raise KeyError('mine')"))
    guarded, plain = hooked(script), forked_python(script)
    assert guarded.returncode == 1 and guarded.stderr.endswith(plain.stderr), guarded.stderr


@pytest.mark.parametrize("batches", [LOADER, "torch.ones(6, 2)"], ids=["loader", "optimizer"])
def test_plain_loop_is_counted_and_its_hang_is_reported(batches):
    script = write(LOOP.format(batches=batches, then="time.sleep(2.5)"))
    done = hooked(script, hang_timeout_s=1, dirpath="here")
    report = read_folder("here")
    assert done.returncode == 0 and report._coverage.iterations == {"loop": 6}, done.stderr
    assert [each.kind for each in report.findings] == ["hang"] and not report.checks
    assert (str(Path(script).absolute()), 9) in lines_of(report.findings[0])
    assert len(summaries()) == 1


def test_wait_after_a_plain_loop_is_no_hang():
    script = write(LOOP.format(batches=LOADER, then="pass") + "    time.sleep(1.5)\n")
    done = hooked(script, hang_timeout_s=0.5)
    report = read_folder("syncguard_logs")
    assert report._coverage.iterations == {"loop": 6} and not report.findings, done.stderr


def test_finished_engines_models_are_freed():
    script = write("""
        import gc, weakref, torch
        from ignite.engine import create_supervised_trainer

        def trial():
            optimizer = torch.optim.Adam((model := torch.nn.Linear(2, 2)).parameters())
            trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
            trainer.run([(torch.ones(2, 2),) * 2] * 3)
            return weakref.ref(model.weight)

        weights = [trial() for _ in range(3)]
        gc.collect()
        print([each() for each in weights])
    """)
    done = hooked(script)
    assert done.stdout == "[None, None, None]\n" and summaries()[0]["checks"] == 3, done.stderr


IGNITE = """
    import torch
    from ignite.engine import Engine, Events
    from ignite.contrib.handlers import tensorboard_logger

    model, batches = torch.nn.Linear(2, 1), torch.utils.data.DataLoader(torch.ones(6, 2))
    trainer, evaluator = (Engine(lambda engine, batch: model(batch).item()) for _ in range(2))
    trainer.on(Events.COMPLETED)(lambda: evaluator.run(batches))
    {own}
    with tensorboard_logger.TensorboardLogger("board") as logger:
        logger.attach_output_handler(trainer, Events.COMPLETED, "train", output_transform=float)
        trainer.run(batches)
"""
LIGHTNING = """
    from lightning.pytorch import Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel

    callbacks = []
    {own}
    if __name__ == "__main__":
        options = dict(accelerator="cpu", max_steps=12, limit_val_batches=0, logger=False)
        Trainer(callbacks=callbacks, **options).fit(BoringModel())
"""
TRANSFORMERS = """
    import torch, transformers

    sizes = dict(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    data = [dict.fromkeys(["input_ids", "labels"], torch.arange(4))] * 48
    settings = dict(max_steps=6, gradient_accumulation_steps=2, report_to="none", use_cpu=True)
    arguments = transformers.TrainingArguments("out", **settings)
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    {own}
    trainer.train()
"""
WRAPPED = """
    import torch

    {own}
    for batch in torch.utils.data.DataLoader(torch.ones(12, 2)):
        step(batch)
"""
OWN = {
    IGNITE: "import ignite_syncguard as s; "
    "s.SyncGuard(every_n_steps=2).attach(trainer).attach(evaluator)",
    LIGHTNING: "import lightning_syncguard as s; callbacks = [s.SyncGuard(every_n_steps=2)]",
    TRANSFORMERS: "import transformers_syncguard as s; "
    "s.SyncGuard(every_n_steps=2).attach(trainer)",
    WRAPPED: "import syncguard; step = syncguard.Guard(every_n_steps=2).wrap(abs)",
}
NAMES = ["ignite", "lightning", "transformers", "wrapped"]


@pytest.mark.parametrize("script", [IGNITE, LIGHTNING, full(TRANSFORMERS)], ids=NAMES[:3])
def test_each_framework_gets_one_guard_with_the_flags(script):
    done = launched("--every-n-steps", "3", write(script.format(own="")))
    assert [each["checks"] for each in summaries()] == [4], done.stderr
    assert done.returncode == 0 and "SyncGuard has failed" not in done.stderr
    assert "own guard" not in done.stderr
    if script is IGNITE:
        assert b"syncguard/checks" in next(Path("board").glob("events.*")).read_bytes()


@pytest.mark.parametrize("script", OWN, ids=NAMES)
def test_script_with_a_guard_gets_no_second_one(script):
    done = hooked(write(script.format(own=OWN[script])), every_n_steps=3)
    assert [each["checks"] for each in summaries()] == [6], done.stderr
    assert done.stderr.count("[syncguard] The program's own guard") == 1
    assert "ignores --every-n-steps." in done.stderr


@pytest.mark.full
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_child_ranks_are_guarded(strategy):
    script = LIGHTNING.replace("dict(", f"dict(devices=2, strategy={strategy!r}, ").format(own="")
    done = launched("--every-n-steps", "3", write(script))
    assert sorted((each["rank"], each["checks"]) for each in summaries()) == [(0, 4), (1, 4)], done


UNEVEN = """
    import sys, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for index, batch in enumerate(torch.utils.data.DataLoader(torch.ones(12, 2))):
        model(batch).sum().backward()
        optimizer.step()
        if index == 7 and (dist.get_rank() == 1 or "--fixed" in sys.argv):
            dist.barrier()
    dist.destroy_process_group()
"""


def torchrun():
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *place]


@needs_flight_recorder
@pytest.mark.full
def test_mismatch_under_torchrun_is_reported():
    with subprocess.Popen([*RUN, *torchrun(), write(UNEVEN)]) as job:
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and not list(Path().glob("syncguard_logs/findings-*")):
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(0.5)
                break
        time.sleep(1)
        job.terminate()
    (finding,) = bugs(read_folder("syncguard_logs"))
    assert (finding.kind, finding.evidence["odd_ranks"]) == ("rank-mismatch", [1])
    assert (str(Path("train.py").absolute()), 11) in lines_of(finding)


def test_ranks_in_step_under_torchrun_are_guarded_and_silent():
    done = launched(*torchrun(), write(UNEVEN), "--fixed")
    assert done.returncode == 0 and not read_folder("syncguard_logs").findings, done.stderr
    assert sorted(each["rank"] for each in summaries()) == [0, 1]


def test_switch_turns_it_off():
    script = write("import sys; print('wrapt' in sys.modules)")  # the hooks import it at once
    assert [launched(script, SYNCGUARD=each).stdout for each in ("", "off")] == [
        "True\n",
        "False\n",
    ]


def test_users_sitecustomize_still_runs():
    Path("site").mkdir()
    write("MARK = 'mine'", "site/sitecustomize.py")
    script = write("import sys; print(sys.modules['sitecustomize'].MARK)")
    paths = os.pathsep.join([str(Path("site").absolute()), os.environ["PYTHONPATH"]])
    assert launched(script, PYTHONPATH=paths).stdout == "mine\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a program"),
        (["missing.py"], "no script or command named 'missing.py'"),
        (["--budget", "2", "missing.py"], "budget must be"),
        (["--ignore", "no-such-kind", "missing.py"], "no-such-kind"),
    ],
)
def test_bad_usage_names_its_cause(arguments, message, capsys):
    assert main(["run", *arguments]) == 2 and message in capsys.readouterr().err


RACES = pytest.mark.parametrize(
    "program",
    [
        "ignite_average.py",
        "plain_teacher.py",
        "plain_teacher.py --loader",
        "plain_teacher.py --no-optimizer",
    ],
)


@pytest.mark.gpu
@RACES
def test_race_is_found_in_an_unchanged_script(program):
    script, *arguments = program.split()
    done = (launched if "ignite" in script else hooked)(SCRIPTS / script, *arguments)
    (finding,) = bugs(read_folder("syncguard_logs"))
    lines = enumerate((SCRIPTS / script).read_text().splitlines(), 1)
    marked = {(str(SCRIPTS / script), at) for at, line in lines if line.endswith("# culprit")}
    assert finding.kind == "stream-race" and marked <= lines_of(finding), done.stderr


@pytest.mark.gpu
@RACES
def test_fixed_script_is_watched_silent_and_unchanged(program):
    script, *arguments = *program.split(), "--fixed"
    guarded, plain = (start(SCRIPTS / script, *arguments) for start in (hooked, forked_python))
    assert guarded.stdout == plain.stdout != "", guarded.stderr
    assert main(["report", "syncguard_logs"]) == 0, guarded.stderr


@pytest.mark.gpu
@pytest.mark.stalls
def test_assert_in_a_plain_loop_names_its_line():
    script = write("""
        import torch
        table = torch.nn.Embedding(10, 4).cuda()
        for ids in torch.utils.data.DataLoader(torch.arange(11)):
            rows = table(ids.cuda())
            rows.sum().item()
    """)
    gpu_lock.require()
    done = hooked(script)
    (finding,) = bugs(read_folder("syncguard_logs"))
    assert done.returncode == 1 and "10 is out of range" in finding.message, done.stderr
    assert (str(Path(script).absolute()), 5) in lines_of(finding)
