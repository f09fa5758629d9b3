"""Each fault strikes a command that has halted, lets it go on, and lasts until the command has ended."""

import os
import shutil
import signal
import time
from contextlib import contextmanager, nullcontext

from pyarrow import fs

from tests.soak.victim import outcome_of


@contextmanager
def kill(trial, victim):
    victim.go_on()
    time.sleep(trial.random.choice([0, 0.001, 0.005, 0.02]))
    victim.process.kill()
    yield


@contextmanager
def _failing(trial, victim, fates):
    trial.proxy.fate = lambda _: next(fates, None)
    victim.go_on()
    yield
    trial.proxy.fate = lambda _: None


def refused_requests(trial, victim):
    fates = trial.random.choice([["slow down"] * 2, ["deny"], ["deny"] * 10_000])
    return _failing(trial, victim, iter(fates))


def cut_requests(trial, victim):
    fates = trial.random.choices(["drop", "lose the answer", "cut the answer", None], k=4)
    return _failing(trial, victim, iter([trial.random.choice(["lose the answer", "cut the answer"]), *fates]))


@contextmanager
def flipped_bytes(trial, victim):
    """In a stored file of the run or the bundle. The process is frozen meanwhile, so that no file comes or goes."""
    with _frozen(victim):
        files = [file for file in files_under(trial.root) if ".draft" not in file.path and file.info().size]
        if files:
            trial.note = _flip(trial.random.choice(files), trial.random)
    yield


def _flip(file, random):
    start = random.randrange(len(content := bytearray(file.read_bytes())))
    for at in range(start, min(start + random.choice([1, 1, 512]), len(content))):
        content[at] ^= 1 << random.randrange(8)
    with file.filesystem.open_output_stream(file.path, None) if file.is_remote else open(file.path, "r+b") as sink:
        sink.write(content)
    return f"{file.name} at {start}"


@contextmanager
def full_disk(trial, victim):
    """The disk of TMPDIR too, where whatever goes to S3 is drafted."""
    ballast = trial.disk / "ballast"
    with ballast.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(trial.disk).free - trial.random.choice([0, 8192, 65536]))
    victim.go_on()
    yield
    ballast.unlink()


@contextmanager
def second_writer(trial, victim):
    """Beside the first, or while that is frozen for so long that on S3 it is taken for dead."""
    if is_beside := trial.random.random() < 0.3:
        victim.go_on()
    with nullcontext() if is_beside else _frozen(victim):
        trial.note = f"{'beside' if is_beside else 'while frozen'}, the second {outcome_of(trial.rival)[0]};"
    yield


@contextmanager
def _frozen(victim):
    os.kill(victim.process.pid, signal.SIGSTOP)
    yield
    os.kill(victim.process.pid, signal.SIGCONT)
    victim.go_on()


def files_under(folder):
    found = folder.filesystem.get_file_info(fs.FileSelector(folder.path, allow_not_found=True, recursive=True))
    return [
        folder / each.path.removeprefix(f"{folder.path}/")
        for each in sorted(found, key=lambda each: each.path)
        if each.is_file
    ]


ANYWHERE = [kill, flipped_bytes, full_disk, second_writer]
ON_S3 = [*ANYWHERE, refused_requests, cut_requests]
