import tempfile
import threading
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from funnelrank.errors import UserError
from funnelrank.features.batch import collate
from funnelrank.features.block import Block
from funnelrank.features.encoding import Encoder
from funnelrank.job.sources import NegativeSampling, Source
from funnelrank.parquet.manifest import cut, scan
from funnelrank.parquet.reader import Reader
from funnelrank.stream.prefetch import read_ahead
from funnelrank.stream.rows import scoring_rows, training_rows
from funnelrank.stream.schedule import Order, Schedule, default_lanes
from tests.logs import funnel, set_up, small_job, write

# For each file: its partition, its rows, and the rows in each of its row groups.
LAYOUTS = st.lists(
    st.tuples(st.sampled_from([2, 9, 10]), st.integers(0, 90), st.integers(1, 100)), min_size=1, max_size=5
)


def numbered(folder, layout):
    """Each row holds its number, counted in the order in which the files sort."""
    start = 0
    for at, (day, rows, group) in enumerate(sorted(layout, key=lambda file: str(file[0]))):
        write(
            {"row": np.arange(start, start + rows)}, Path(folder, f"day={day}", f"{at}.parquet"), row_group_size=group
        )
        start += rows
    return scan([Source(path=[str(folder)])], "data", allow_empty=True)


def batches(manifest, order, steps, workers, column="row"):
    """Each global batch: the workers' slices, end to end."""
    schedule, reader = Schedule(manifest, order), Reader(manifest, [column], lambda rows: rows)
    streams = [training_rows(reader, schedule, steps, worker, workers) for worker in range(workers)]
    return [
        [row for runs in step for run in runs for row in run[column].to_pylist()] for step in zip(*streams, strict=True)
    ]


@settings(max_examples=120)
@given(
    layout=LAYOUTS.filter(lambda files: any(rows for _, rows, _ in files)),
    kind=st.sampled_from(["shuffled", "by_partition", "as_written"]),
    size=st.integers(1, 70),
    lanes=st.integers(1, 9),
    window=st.integers(1, 60),
    workers=st.integers(2, 7),
    resume=st.floats(0, 1),
)
def test_each_row_is_read_once_in_an_epoch_and_any_workers_make_the_same_batches(
    layout, kind, size, lanes, window, workers, resume
):
    with tempfile.TemporaryDirectory() as folder:
        manifest = numbered(folder, layout)
        order = Order(kind=kind, seed=1, span=size, lanes=min(lanes, size), window=window)
        steps = Schedule(manifest, order).steps_per_epoch
        alone = batches(manifest, order, range(2 * steps), 1)
        for epoch in (alone[:steps], alone[steps:]):
            assert sorted(row for batch in epoch for row in batch) == list(range(manifest.rows))
        assert sum(len(batch) != size for batch in alone[:steps]) <= (3 if kind == "by_partition" else 1)
        start = int(resume * 2 * steps)
        assert batches(manifest, order, range(start, 2 * steps), workers) == alone[start:]


@settings(max_examples=40)
@given(layout=LAYOUTS, size=st.integers(1, 70), workers=st.integers(1, 7))
def test_scoring_gives_every_row_in_order_and_every_worker_the_same_steps(layout, size, workers):
    with tempfile.TemporaryDirectory() as folder:
        manifest = numbered(folder, layout)
        reader = Reader(manifest, ["row"], lambda rows: rows)
        shares = [list(scoring_rows(reader, manifest.pieces(), size, worker, workers)) for worker in range(workers)]
    assert len({len(steps) for steps in shares}) == 1
    rows = [row for steps in shares for runs in steps for run in runs for row in run["row"].to_pylist()]
    assert rows == list(range(manifest.rows))


def test_the_three_orders_are_what_they_say(tmp_path):
    manifest = numbered(tmp_path, [(2, 100, 10), (9, 100, 10), (10, 100, 10)])

    def read(kind, column="row", seed=0, epoch=0):
        order = Order(kind=kind, seed=seed, span=20, lanes=1 if kind == "as_written" else 2, window=30)
        return np.concatenate(batches(manifest, order, range(15 * epoch, 15 * epoch + 15), 1, column))

    assert read("as_written").tolist() == list(range(300))
    assert read("by_partition", "day").tolist() == [2] * 100 + [9] * 100 + [10] * 100
    for kind in ("shuffled", "by_partition"):
        assert np.mean(np.diff(read(kind)) == 1) < 0.1
        assert np.mean(read(kind) == read(kind, seed=1)) < 0.1
        assert np.mean(read(kind) == read(kind, epoch=1)) < 0.1


@pytest.mark.parametrize("workers", [1, 2, 8])
def test_all_workers_together_decode_the_data_about_once(tmp_path, workers):
    manifest = numbered(tmp_path, [(2, 33_333, 500), (9, 10_000, 700)])
    order = Order(kind="shuffled", seed=0, span=256, lanes=default_lanes(manifest, "shuffled", 256), window=1000)
    schedule, reader = Schedule(manifest, order), Reader(manifest, ["row"], lambda rows: rows)
    for worker in range(workers):
        list(training_rows(reader, schedule, range(schedule.steps_per_epoch), worker, workers))
    assert order.lanes == 8
    assert manifest.rows <= reader.rows_decoded <= 1.2 * manifest.rows


def test_the_stream_holds_a_few_windows_however_many_rows_there_are(tmp_path):
    manifest = numbered(tmp_path, [(2, 2_000_000, 1_000_000)])
    schedule = Schedule(manifest, Order(kind="shuffled", seed=0, span=4096, lanes=1, window=20_000))
    before = pa.total_allocated_bytes()
    rows = training_rows(Reader(manifest, ["row"], lambda rows: rows), schedule, range(schedule.steps_per_epoch), 0, 1)
    assert max(pa.total_allocated_bytes() - before for _ in rows) < 4_000_000  # of 16 MB


@pytest.mark.parametrize(
    ("options", "window", "is_whole"),
    [
        ({}, 200_000, True),
        ({}, 199_999, False),
        ({"use_dictionary": False}, 200_000, False),
        ({"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}, 200_000, False),
    ],
    ids=["dictionary", "dictionary past the window", "plain", "deltas"],
)
def test_little_text_is_decoded_at_once_however_large_the_window(tmp_path, options, window, is_whole):
    url = pa.DictionaryArray.from_arrays(np.zeros(200_000, np.int32), ["x" * 500]).cast(pa.string())
    write({"url": url}, tmp_path / "a.parquet", **options)
    manifest, decoded = scan([Source(path=[str(tmp_path)])], "data"), []

    def encode(rows):
        decoded.append((len(rows), rows["url"].nbytes))
        return pa.record_batch({"id": np.zeros(len(rows), np.int32)})

    schedule = Schedule(manifest, Order(kind="shuffled", seed=0, span=4096, lanes=1, window=window))
    next(training_rows(Reader(manifest, ["url"], encode), schedule, range(1), 0, 1))
    rows, sizes = zip(*decoded, strict=True)
    assert sum(rows) == 200_000
    assert max(sizes) < 10_000_000
    assert (len(rows) == 1) == is_whole
    assert is_whole or sum(sizes) >= 100_000_000


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary(), pa.string_view()], ids=str)
@pytest.mark.parametrize("dictionary_bytes", [2**10, 2**20], ids=["overflowing", "whole"])
def test_a_row_group_read_whole_is_encoded_as_one_read_in_chunks(tmp_path, kind, dictionary_bytes):
    numbers = np.random.default_rng(0).zipf(1.2, 40_000)
    text = pa.array([None if at % 7 == 0 else f"é{each}" for at, each in enumerate(numbers)], kind)
    log = {"User": text, "city": text, "empty": pa.nulls(len(text), kind), "tags": numbers.reshape(-1, 1).tolist()}
    log |= {"action": pa.array(np.where(numbers == 1, "click", "view").tolist(), kind)}
    write(log, tmp_path / "train" / "day=3" / "a.parquet", dictionary_pagesize_limit=dictionary_bytes)
    features = {"user": "id", "city": "category", "empty": "id", "tags": "id", "day": "category"}
    tasks = {"click": {"label": {"column": "action", "equals": "click"}}}
    setup = set_up(small_job(tmp_path, features=features, tasks=tasks))
    reader = Encoder(setup.encoding, setup.job.graph).reader(setup.train)
    pieces = cut(setup.train.pieces(), 5, len(text))
    whole, chunked = list(reader.read(pieces, rows_held=len(text))), list(reader.read(pieces))
    assert (len(whole), len(chunked)) == (3 if kind == pa.string_view() else 1, 3)
    assert pa.Table.from_batches(whole).equals(pa.Table.from_batches(chunked))


def test_a_row_group_read_whole_may_lack_an_optional_column_and_use_another_twice(tmp_path):
    numbers = np.arange(20_000)
    log = {"ms": numbers % 90, "click": numbers % 3 == 0, "tags": numbers.reshape(-1, 1).tolist(), "tags.list": numbers}
    write(log, tmp_path / "train" / "a.parquet")
    write(log | {"new": numbers}, tmp_path / "train" / "b.parquet")
    features = {"ms": "number", "new": {"type": "id", "optional": True}, "listed": {"type": "id", "columns": "tags.*"}}
    tasks = {"click": {"label": "click"}}
    setup = set_up(small_job(tmp_path, features=features, tasks=tasks))
    reader, pieces = Encoder(setup.encoding, setup.job.graph, "ms").reader(setup.train), setup.train.pieces()
    whole, chunked = list(reader.read(pieces, rows_held=len(numbers))), list(reader.read(pieces))
    assert (len(whole), len(chunked)) == (2, 4)
    assert pa.Table.from_batches(whole).equals(pa.Table.from_batches(chunked))


def test_a_row_group_read_whole_holds_one_decoded_column_and_those_that_are_reused(tmp_path):
    write(dict.fromkeys(names := list("abcdefgh"), np.arange(100_000)), tmp_path / "a.parquet")
    manifest, before, held = scan([Source(path=[str(tmp_path)])], "data"), pa.total_allocated_bytes(), []

    def encode(rows):
        assert rows["a"] is rows["a"]
        held.extend((pa.total_allocated_bytes() - before) // column.nbytes for column in map(rows.__getitem__, names))
        return pa.record_batch({"a": rows["a"]})

    list(Reader(manifest, names, encode, reused={"a"}).read(manifest.pieces(), rows_held=100_000))
    assert held == [1, *[2] * 7]


@pytest.mark.parametrize("rows_held", [0, 20_000], ids=["in chunks", "whole"])
def test_a_damaged_page_is_blamed_on_its_file_and_row_group(tmp_path, rows_held):
    write({"x": np.arange(20_000)}, file := tmp_path / "a.parquet", write_page_checksum=True)
    manifest, octets = scan([Source(path=[str(tmp_path)])], "data"), bytearray(file.read_bytes())
    octets[pq.read_metadata(file).row_group(0).column(0).data_page_offset + 1000] ^= 1
    file.write_bytes(octets)
    reader = Reader(manifest, ["x"], lambda rows: pa.record_batch({"x": rows["x"]}))
    with pytest.raises(UserError, match=r"a\.parquet: row group 0 cannot be read as Parquet .*checksum"):
        list(reader.read(manifest.pieces(), rows_held))


def test_the_order_of_rows_is_the_one_that_stored_runs_go_on_in(tmp_path):
    manifest = numbered(tmp_path, [(2, 20, 6)])
    order = Order(kind="shuffled", seed=0, span=8, lanes=2, window=5)
    assert batches(manifest, order, range(3), 1) == [
        [6, 7, 9, 10, 13, 19, 18, 14],
        [0, 11, 8, 3, 12, 15, 17, 16],
        [5, 1, 4, 2],
    ]


def test_a_shuffled_row_keeps_all_of_its_columns(tmp_path):
    log = funnel(3000).to_pydict()
    log["user"][::7] = [None] * len(log["user"][::7])
    log["tags"] = [list(range(row % 4)) for row in log["row"]]
    log["vector"] = [[row, -1.0] for row in log["price"]]
    write(log, tmp_path / "train" / "a.parquet", row_group_size=400)
    features = {"user": "id", "price": "number", "tags": "category", "vector": "vector"}
    tasks = {"buy": {"label": "buy"}, "click": {"label": "click", "given": "buy"}}
    setup = set_up(small_job(tmp_path, features=features, tasks=tasks))
    encoder = Encoder(setup.encoding, setup.job.graph, "price", keep=[pa.field("row", pa.int64())])
    schedule = Schedule(setup.train, Order(kind="shuffled", seed=0, span=256, lanes=3, window=300))
    for runs in training_rows(encoder.reader(setup.train), schedule, range(schedule.steps_per_epoch), 1, 2):
        batch = collate(runs, encoder)
        expected = collate([encoder(pa.table(log).take(batch.source["keep/row"]))], encoder)
        for part in ("values", "own", "joint", "orphan", "weight"):
            np.testing.assert_array_equal(getattr(batch, part), getattr(expected, part), strict=True)
        for name, bags in expected.bags.items():
            np.testing.assert_equal(astuple(batch.bags[name]), astuple(bags))


def test_negative_sampling_keeps_every_positive_and_the_negatives_total_weight(tmp_path):
    clicks = (np.arange(40_000) % 10 == 0).astype(np.float32)
    write({"joint/click": clicks, "weight": np.ones(40_000, np.float32)}, tmp_path / "a.parquet")
    manifest = scan([Source(path=[str(tmp_path)])], "data")
    schedule = Schedule(manifest, Order(kind="shuffled", seed=0, span=1000, lanes=1, window=5000))
    reader = Reader(manifest, ["joint/click", "weight"], lambda rows: rows)
    steps = training_rows(reader, schedule, range(40), 0, 1, NegativeSampling(task="click", rate=0.25))
    kept = Block.join([run for runs in steps for run in runs])
    positive, weights = kept["joint/click"] == 1, kept["weight"]
    assert (positive.sum(), set(weights[positive]), set(weights[~positive])) == (4000, {1}, {4})
    assert weights[~positive].sum() == pytest.approx(36_000, rel=0.03)


def test_reading_ahead_passes_on_the_items_and_then_the_error():
    def items():
        yield threading.current_thread()
        raise KeyError("late")

    with read_ahead(items(), 2) as ahead:
        assert next(ahead) is not threading.current_thread()
        with pytest.raises(KeyError, match="late"):
            next(ahead)


def test_reading_ahead_begins_before_an_item_is_asked_for():
    begun = threading.Event()
    with read_ahead((begun.set() for _ in iter(int, 1)), 2):
        assert begun.wait(10)


def test_an_abandoned_read_ahead_ends_its_thread():
    with read_ahead((threading.current_thread() for _ in iter(int, 1)), 2) as ahead:
        thread = next(ahead)
    thread.join(10)
    assert not thread.is_alive()
