"""Strikes train, export and load with seeded faults. `python -m tests.soak.trials DISK FIRST STOP` runs some trials.

DISK is a small disk, which is filled. In each trial a run of one epoch and its bundle are the old model, and a run
of two epochs is the new one. A fault may end in a refusal. Unless it damaged a stored file, the same command must
then give the right model.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import count
from pathlib import Path
from random import Random

import funnelrank
from funnelrank.storage import locate
from tests.logs import columns, funnel, small_job, write
from tests.servers.proxy import proxy_to
from tests.servers.s3 import seaweedfs
from tests.soak import faults
from tests.soak.victim import hurry, outcome_of, prepare_forks, scores, started

COMMANDS = ("train", "resume", "export", "load")


def copy(source, target):
    for file in faults.files_under(source):
        if not file.name.endswith(".lock"):
            (target / file.path.removeprefix(f"{source.path}/")).write_bytes(file.read_bytes())


class Models:
    """Made without a fault: the runs `old` and `new`, a bundle of each, and what they predict."""

    def __init__(self, folder):
        self.folder, self.root = folder, locate(folder)
        self.data = write(funnel(256), folder / "train" / "a.parquet", row_group_size=128)
        valid = write(funnel(100, seed=1), folder / "valid" / "a.parquet")
        self.job = small_job(folder, data={"valid": str(valid)}, checkpoint={"every_steps": 3})
        self.predicted, self.scored = {}, {}
        for name, epochs in {"old": 1, "new": 2}.items():
            funnelrank.train(self.job, [f"run.dir={folder / name}", f"train.epochs={epochs}"])
            funnelrank.export(folder / name, out=folder / f"{name}-bundle")
            self.predicted[name], self.scored[name] = self.predictions(folder / name), scores(folder / f"{name}-bundle")
        assert self.predicted["old"] != self.predicted["new"] and self.scored["old"] != self.scored["new"]

    def predictions(self, run):
        funnelrank.predict(str(run), self.data, out=self.folder / "predictions.parquet")
        return columns(self.folder / "predictions.parquet")["pred_buy_joint"].tolist()


class Trial:
    def __init__(self, models, name, place, disk, proxy, random):
        self.models, self.name, self.disk, self.proxy, self.random, self.note = models, name, disk, proxy, random, ""
        self.root, data = place / "stored", place / "data"
        self._run, self._bundle = self.root / "run", self.root / "bundle"
        if name in ("train", "resume"):
            copy(models.root / "train", data)
            overrides = [f"run.dir={self._run}", f"data.train={data}", "train.epochs=2"]
            self.command = self.rival = partial(funnelrank.train, models.job, overrides)
            if name == "resume":
                copy(models.root / "old", self._run)
            return
        copy(models.root / "old-bundle", self._bundle)
        export = partial(funnelrank.export, out=str(self._bundle))
        if name == "export":
            copy(models.root / "new", self._run)
            self.command, self.rival = partial(export, str(self._run)), partial(export, models.folder / "old")
        else:
            self.command, self.rival = partial(scores, str(self._bundle)), partial(export, models.folder / "new")

    def start(self, moment):
        return started(self.command, {"AWS_ENDPOINT_URL": self.proxy.endpoint, "TMPDIR": str(self.disk)}, moment)

    def judge(self, fault, ending, result):
        """Gives how the trial ended, or raises."""
        assert ending in ("done", "refused") or (ending, fault) == ("killed", faults.kill), result
        is_damaged, is_contested = fault is faults.flipped_bytes, fault is faults.second_writer
        either = list(self.models.scored.values())
        if self.name == "load" and ending == "done":
            assert result in (either if is_contested else either[:1])
        if self.name == "load" and is_contested:
            assert ending == "done", result
        if self.name in ("export", "load") and not is_damaged:  # whatever happened, there is a whole bundle
            assert scores(self._bundle) in either
        if ending != "done" and (again := outcome_of(self.command))[0] == "refused":
            assert is_damaged, again
            return "refused for good"
        if self.name in ("train", "resume"):
            model, right = partial(self.models.predictions, self._run), [self.models.predicted["new"]]
        else:
            model = partial(scores, self._bundle)
            right = either if is_contested else [self.models.scored["new" if self.name == "export" else "old"]]
        if (found := outcome_of(model))[0] == "refused":
            assert is_damaged, found
            return "refused for good"
        assert found[1] in right, "a wrong model"
        return "right at once" if ending == "done" else "right when run again"


def soak(models, stores, numbers, **surroundings):
    """Yields each trial's fault and ending."""
    lengths = {}
    for number in numbers:
        random = Random(number)
        store, name = random.choice(list(stores)), random.choice(COMMANDS)
        fault = random.choice(faults.ON_S3 if store == "s3" else faults.ANYWHERE)
        for attempt in count():  # the first only counts the command's moments, and a chosen one may never come
            (stores["disk"] / "trials").delete()
            place = stores[store] / f"trials/{number}-{attempt}"
            trial = Trial(models, name, place, random=random, **surroundings)
            moment = random.randrange(lengths[store, name]) if (store, name) in lengths else None
            with trial.start(moment) as victim:
                if (word := victim.next_word())[0] == "halted":
                    print(f"{number}: {name} on {store}, {fault.__name__} at {moment}:", end=" ", flush=True)
                    with fault(trial, victim):
                        word = victim.next_word()
                    if fault is faults.flipped_bytes and not trial.note:
                        print("nothing was stored yet")
                        continue
                    break
                assert word[0] == "done", word
                lengths[store, name] = victim.moments
        print(trial.note, word[0], word[1] if word[0] == "refused" else "", end=" => ", flush=True)
        print(ending := trial.judge(fault, *word), flush=True)
        yield fault.__name__, ending


def main(disk, first, stop):
    hurry()
    with tempfile.TemporaryDirectory() as folder, seaweedfs(Path(folder, "s3")) as s3:
        os.environ.update(s3.env)
        models, stores = Models(Path(folder)), {"disk": locate(disk), "s3": locate(f"s3://{s3.bucket}")}
        (stores["s3"] / "imports").write_text("boto3")
        prepare_forks()
        with proxy_to(s3.endpoint, lambda _: None) as proxy:
            results = list(soak(models, stores, range(int(first), int(stop)), disk=Path(disk), proxy=proxy))
    print(json.dumps({"faults": Counter(each for each, _ in results), "endings": Counter(each for _, each in results)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
