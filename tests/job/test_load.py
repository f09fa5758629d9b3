import subprocess
import sys

import pytest

from funnelrank import UserError
from funnelrank.job import syntax
from funnelrank.job.load import load_job

MINIMAL = """\
run: {dir: runs/a}
data: {train: logs}
features:
  user: {type: id}
  price: {type: number}
tasks:
  click: {label: is_click}
  buy: {label: is_buy, given: click}
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(MINIMAL)
    return path


def test_a_minimal_job_gets_the_documented_defaults(file):
    job = load_job(file)
    assert (job.model.sharing, job.model.activation, len(job.model.experts["shared"])) == ("mmoe", "silu", 4)
    assert (job.train.batch_size, job.embeddings.optimizer, job.tasks["buy"].method) == (
        1024,
        "rowwise_adagrad",
        "block",
    )
    assert [output.column for output in job.graph.outputs] == ["pred_click", "pred_buy", "pred_buy_joint"]


def test_overrides_set_add_and_remove_keys(file):
    job = load_job(file, ["train.epochs=7", "model.expert_layers=[8, 4]", "features.price=null", "run.dir=2026"])
    assert (job.train.epochs, job.model.expert_layers, list(job.features), job.run.dir) == (7, [8, 4], ["user"], "2026")


def test_an_override_leaves_alone_what_shares_its_yaml_alias(file):
    file.write_text(MINIMAL.replace("user: {type: id}", "user: &id {type: id}\n  item: *id"))
    job = load_job(file, ["features.item.buckets=10"])
    assert (job.features["user"].buckets, job.features["item"].buckets) == (None, 10)


@pytest.mark.parametrize("sharing", ["embedding", "asymmetric", "gated", "mmoe", "ple", "snr"])
def test_the_resolved_job_loads_as_the_same_job(file, sharing):
    odd = ["features.on={type: category, role: bias, serve_as: '1e3'}", "data.train={path: l, where: {dt: [01, 07]}}"]
    job = load_job(file, [f"model.sharing={sharing}", "tasks.buy.method=dr", "train.balance=dwa", *odd])
    file.write_text(syntax.dump(job.resolved()))
    assert load_job(file) == job


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", 'train.epoch is not a known key. Did you mean "epochs"?'),
        ("trian.epochs=3", 'trian is not a known key. Did you mean "train"?'),
        ("train.epochs=three", "train.epochs: Input should be a valid integer, not 'three'"),
        ("train.epochs=true", "train.epochs: Input should be a valid integer"),
        ("train.epochs=0", "train.epochs: Input should be greater than or equal to 1"),
        ("train.epochs", "Write KEY=VALUE"),
        ("run.dir=null", "run.dir is required"),
        ("tasks.click.given=buy", "makes a cycle"),
        ("tasks.click.given=click", "tasks.click.given makes a cycle: click -> click"),
        ("tasks.buy.given=clik", 'tasks.buy.given names no task: "clik". Did you mean "click"?'),
        ("tasks.click.kind=amount", "tasks.buy.given must name a binary task"),
        ("tasks.click.method=esmm", "tasks.click.method would be ignored"),
        ("tasks.click.loss=mse", "tasks.click.loss would be ignored"),
        ("tasks.t={label: t, given: click, kind: rate, method: esmm}", "tasks.t.method esmm needs a binary task"),
        ("tasks.buy_joint={label: x}", "would both write pred_buy_joint"),
        ("features.is_buy={type: number}", 'features.is_buy reads "is_buy", the label of task "buy"'),
        ("features.all={type: number, columns: is_*}", 'features.all reads "is_click"'),
        ("features.user.dim=10", "features.user.dim: Input should be a multiple of 4"),
        ("features.price.buckets=10", "features.price.buckets would be ignored"),
        ("features.item={type: category, table: user}", "Ids share with ids"),
        ("embeddings.sharding=column_wise", "embeddings.optimizer: adagrad"),
        ("data.train={path: l, where: {country: [DE, US]}}", "one_of"),
        ("data.negative_sampling={task: view, rate: 0.1}", "data.negative_sampling.task names no task"),
        ("train.validate.metric=buy.auk", 'Did you mean "buy.auc"?'),
        ("train={epochs: 2, validate: {every_steps: 10}}", "there is no data.valid"),
        ("data.valid=0.9", "data.valid: Input should be less than or equal to 0.5"),
        ("launch.workers=[4, 2]", "launch.workers must be a count, or a range"),
    ],
)
def test_a_mistake_is_named_by_its_key(file, override, message):
    with pytest.raises(UserError) as raised:
        load_job(file, [override])
    assert message in str(raised.value)


def test_features_that_share_a_table_must_agree_on_its_size(file):
    with pytest.raises(UserError, match=r"features\.item\.buckets is 20, but another feature"):
        load_job(file, ["features.user.buckets=10", "features.item={type: id, table: user, buckets: 20}"])


def test_a_file_saved_on_windows_is_the_same_job(file):
    clean = load_job(file)
    file.write_bytes(b"\xef\xbb\xbf" + MINIMAL.replace("\n", "\r\n").encode())
    assert load_job(file) == clean


def test_values_mean_what_they_appear_to():
    text = "{on: no, 2024: 2026-05-01, a: 1e-3, b: 1_000_000, c: 010, d: 12:30, e: true}"
    expected = {"on": "no", "2024": "2026-05-01", "a": 0.001, "b": 10**6, "c": "010", "d": "12:30", "e": True}
    assert syntax.parse(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "run: {dir: b}\n", 'line 9: "run" is given twice'),
        (MINIMAL.replace("  user", "\tuser"), "line 4: .*Indent with spaces"),
        ("", "a job file is a mapping"),
    ],
)
def test_bad_yaml_is_named_by_its_line(file, text, message):
    file.write_text(text)
    with pytest.raises(UserError, match=message):
        load_job(file)


def test_a_mistake_is_reported_before_torch_or_arrow_loads(file):
    command = [sys.executable, "-X", "importtime", "-m", "funnelrank", "train", file, "train.epoch=3"]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 2
    assert 'Did you mean "epochs"?' in done.stderr
    assert "pydantic" in imported
    assert not imported & {"torch", "pyarrow", "numpy", "ray"}
