"""Training files that change, or whose store fails, while they are read."""

import pickle
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from funnelrank import UserError
from funnelrank.job.sources import Source
from funnelrank.parquet.reader import Reader
from funnelrank.parquet.retries import resuming
from funnelrank.parquet.scanning import scan

ROWS = 80_000


def put(file, first=0, rows=ROWS):
    """On a disk, over the old bytes. Whatever `first` is, the file has the same size and row groups."""
    file.parent.make_folder()
    options = {"row_group_size": rows // 2, "compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"n": np.arange(first, first + rows)}), file.path, filesystem=file.filesystem, **options)
    return file


def manifest_of(file):
    return scan([Source(path=str(file))], "data.train")


def chunks(manifest):
    return Reader(manifest, ["n"], lambda rows: rows["n"].to_pylist()).read(manifest.pieces())


@pytest.mark.parametrize("chunks_before", [0, 1, 3], ids=["unopened", "in a row group", "between row groups"])
def test_no_row_of_a_replaced_file_is_given(anywhere, chunks_before):
    reading = chunks(manifest_of(put(anywhere / "a.parquet")))
    found = [row for _ in range(chunks_before) for row in next(reading)]
    put(anywhere / "a.parquet", first=ROWS)
    with pytest.raises(UserError, match=r"a\.parquet: changed while it was being read"):
        for chunk in reading:
            found += chunk
    assert found == list(range(len(found)))


def test_a_file_that_was_only_touched_or_written_again_is_read_on(anywhere):
    reading = chunks(manifest_of(put(anywhere / "a.parquet")))
    found = next(reading)
    put(anywhere / "a.parquet")
    assert sum(reading, found) == list(range(ROWS))


@pytest.mark.parametrize("fate", ["cut the answer", "slow down", "deny"])
@pytest.mark.parametrize("rows", [4, ROWS], ids=["shorter than an error message", "long"])
def test_a_failed_read_of_a_row_group_is_tried_again(on_s3, through_proxy, fate, rows):
    gets, is_on = count(), []
    file = through_proxy(
        put(on_s3 / "a.parquet", rows=rows),
        lambda request: fate if is_on and request.command == "GET" and next(gets) % 2 == 0 else None,
    )
    manifest = manifest_of(file)
    is_on.append(True)
    assert [row for chunk in chunks(manifest) for row in chunk] == list(range(rows))


def test_reading_resumes_after_the_rows_that_it_gave():
    def one_row_then_failure(given):
        yield pa.record_batch({"n": [given]})
        if given < 9:
            raise OSError("AWS Error NETWORK_CONNECTION")

    assert [rows["n"][0].as_py() for rows in resuming(one_row_then_failure)] == list(range(10))


def test_a_worker_tries_a_request_more_often_than_arrows_default_of_three(on_s3, through_proxy):
    requests = count()
    file = through_proxy(put(on_s3 / "a.parquet", rows=4), lambda _: "slow down" if next(requests) < 3 else None)
    assert pickle.loads(pickle.dumps(file)).is_file()


def test_an_answer_that_breaks_off_is_asked_for_again(on_s3, through_proxy):
    on_s3.write_text("a whole document")
    fates = ["cut the answer"] * 3
    assert through_proxy(on_s3, lambda _: fates.pop() if fates else None).read_text() == "a whole document"
