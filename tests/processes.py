"""Runs a function or a program in another process. Imports are slow, so most are forked."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
import textwrap
import traceback

from tests import gpu_lock

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.preloaded"])
start_the_server = multiprocessing.forkserver.ensure_running


def fork(function, *args):
    """The server has its environment from when it started, so each child gets the present one."""
    process = _SERVER.Process(target=_start, args=(dict(os.environ), function, args))
    process.start()
    return process


def _start(environment, function, args):
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # or a DataLoader's workers start cold
    function(*args)


def _answer(pipe, function, args):
    try:
        answer = pickle.dumps((function(*args), None, gpu_lock.context_has_failed()))
    except BaseException:
        answer = pickle.dumps((None, traceback.format_exc(), gpu_lock.context_has_failed()))
    pipe.send_bytes(answer)


def in_new_process(function, *args):
    """For what spoils a process, such as a profiler or a process group."""
    ours, theirs = _SERVER.Pipe()
    process = fork(_answer, theirs, function, args)
    theirs.close()
    try:
        result, failure, has_faulted = pickle.loads(ours.recv_bytes())
    finally:
        process.join(20)
        process.kill()
    if has_faulted:
        gpu_lock.faults.append("a forked process")
    assert failure is None, failure
    return result


def in_crashing_process(function, *args):
    """For a function that faults the GPU."""
    gpu_lock.require()
    return in_new_process(function, *args)


def _noting_faults(done):
    if gpu_lock.FAULT.search(done.stderr):
        gpu_lock.faults.append("a program that it ran")
    return done


def call(*command, stdin="", **environment):
    """Starts a program cold."""
    environment = os.environ | environment
    return _noting_faults(
        subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment)
    )


def _as_python(arguments, environment, outputs, before):
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    try:
        before()
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, script = arguments, os.path.abspath(arguments[0])
            sys.path.insert(0, os.path.dirname(script))
            runpy.run_path(script, run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()


def forked_python(*arguments, before=bool, **environment):
    """Runs a script or `-m module` as `python` would, but with the libraries already imported.

    The child calls `before` first.
    """
    arguments = list(map(str, arguments))
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.NamedTemporaryFile("r")) for _ in range(2)]
        outputs = [each.name for each in files]
        process = fork(_as_python, arguments, environment, outputs, before)
        stack.callback(process.kill)
        process.join()
        texts = [each.read() for each in files]
    return _noting_faults(subprocess.CompletedProcess(arguments, process.exitcode, *texts))


def python(code, cold=False, **environment):
    """Runs code that must succeed. It takes `cold` to see what imports do."""
    code = textwrap.dedent(code)
    if cold:
        done = call(sys.executable, "-c", code, **environment)
    else:
        with tempfile.NamedTemporaryFile("w", suffix=".py", dir=".") as script:
            print(code, file=script, flush=True)
            done = forked_python(script.name, **environment)
    assert done.returncode == 0, done.stderr
    return done
