import pyarrow.parquet as pq

import funnelrank
from funnelrank.storage import locate
from tests.logs import columns, funnel, small_job, write
from tests.servers.proxy import flaky_proxy


def test_data_run_and_predictions_on_a_flaky_s3_give_what_a_disk_gives(s3, tmp_path, monkeypatch):
    root, rows = f"{s3.bucket}/flaky", funnel(600)
    for day in (0, 1):
        part = rows.slice(300 * day, 300)
        write(part, tmp_path / "train" / f"day={day}" / "a.parquet", row_group_size=100)
        pq.write_table(part, f"{root}/train/day={day}/a.parquet", row_group_size=100, filesystem=s3.filesystem())
    job = small_job(tmp_path, checkpoint={"every_steps": 8, "keep": 1})
    funnelrank.train(job, ["train.epochs=2"])
    funnelrank.predict(tmp_path / "run", tmp_path / "train", out=tmp_path / "p.parquet")

    with flaky_proxy(s3.endpoint, every=11) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        for epochs in (1, 2):
            funnelrank.train(
                job, [f"run.dir=s3://{root}/run", f"data.train=s3://{root}/train", f"train.epochs={epochs}"]
            )
        funnelrank.predict(f"s3://{root}/run", f"s3://{root}/train/day=*", out=f"s3://{root}/p.parquet")
        assert proxy.failures > 10
        assert [entry.base_name for entry in locate(f"s3://{root}/run/checkpoints").entries()] == ["step-000000020"]
    predicted = pq.read_table(f"{root}/p.parquet", filesystem=s3.filesystem())
    assert predicted["pred_buy"].to_pylist() == columns(tmp_path / "p.parquet")["pred_buy"].tolist()


def test_an_object_shorter_than_the_stores_error_message_is_read_again(s3, monkeypatch):
    locate(f"s3://{s3.bucket}/short").write_text("x")
    with flaky_proxy(s3.endpoint, every=2) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        assert [locate(f"s3://{s3.bucket}/short").read_text() for _ in range(4)] == ["x"] * 4
        assert proxy.failures > 1
