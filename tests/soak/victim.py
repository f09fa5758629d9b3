"""Runs one command in a process of its own, and halts it at a chosen moment."""

import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import traceback
from contextlib import contextmanager
from itertools import count

import funnelrank
from funnelrank.errors import Error
from funnelrank.runs import lock
from tests.logs import funnel

_FORKS = multiprocessing.get_context("forkserver")
_SLOW_TO_IMPORT = (
    "torch",
    "torchrec",
    "fbgemm_gpu",
    "onnx",
    "onnxruntime",
    "boto3",
    "botocore",
    "funnelrank",
    "pandas",
)
_PATIENCE_SECONDS = 300


def prepare_forks():
    """Each process then starts with all that this one has imported so far."""
    _FORKS.set_forkserver_preload([name for name in sys.modules if name.partition(".")[0] in _SLOW_TO_IMPORT])


def hurry():
    """A dead job's lease is taken over in a second or two, not in twelve."""
    lock._BEAT_SECONDS = 0.25
    logging.disable(logging.WARNING)


def scores(bundle):
    return funnelrank.Scorer.load(str(bundle)).score(funnel(50))["pred_buy_joint"].to_pylist()


def outcome_of(command):
    try:
        return "done", command()
    except Error as error:
        return "refused", str(error)


class Victim:
    def __init__(self, process, pipe):
        self.process, self._pipe = process, pipe

    def next_word(self):
        """("halted", None); ("done", result), ("refused", message) or ("crashed", traceback); or ("killed", None)."""
        assert self._pipe.poll(_PATIENCE_SECONDS), "it hangs"
        try:
            word, detail, self.moments = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return "killed" if self.process.exitcode == -9 else "crashed", self.process.exitcode
        return word, detail

    def go_on(self):
        self._pipe.send(None)


@contextmanager
def started(command, environment, moment):
    """A moment is just before the command opens, renames or removes a file under TMPDIR, or sends a request."""
    ours, theirs = _FORKS.Pipe()
    process = _FORKS.Process(target=_run, args=(command, environment, moment, theirs))
    process.start()
    theirs.close()
    try:
        yield Victim(process, ours)
    finally:
        process.kill()
        process.join()


def _run(command, environment, moment, pipe):
    os.environ.update(environment)
    tempfile.tempdir = disk = environment["TMPDIR"]
    hurry()
    moments = count()

    def listen(event, arguments):
        is_on_disk = event in ("open", "os.rename", "os.remove") and str(arguments[0]).startswith(disk)
        is_request = (
            event == "http.client.send" and isinstance(arguments[1], bytes) and b" HTTP/1.1" in arguments[1][:999]
        )
        if (is_on_disk or is_request) and threading.current_thread().name != "lease" and next(moments) == moment:
            pipe.send(("halted", None, moment))
            pipe.recv()

    sys.addaudithook(listen)
    try:
        outcome = outcome_of(command)
    except BaseException:
        outcome = "crashed", traceback.format_exc()
    pipe.send((*outcome, next(moments)))
