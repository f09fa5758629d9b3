import json

import pytest

from funnelrank import UserError
from funnelrank.runs.documents import Damaged, Format
from funnelrank.runs.journal import read_journal
from funnelrank.storage import locate

ORIGIN = locate("/some/file.json")
CHECKED = Format(2, checksum_since=2)


def test_a_format_reads_its_earlier_versions_and_refuses_a_later_one():
    second = Format(2, upgrades={1: lambda document: {"names": [document["name"]]}})
    assert second.decode(Format().encode({"name": "a"}), ORIGIN) == {"names": ["a"]}
    assert second.decode(second.encode({"names": ["a"]}), ORIGIN) == {"names": ["a"]}
    with pytest.raises(UserError, match="has format version 2, and this release reads up to 1"):
        Format().decode(second.encode({}), ORIGIN)


def test_no_flipped_bit_changes_what_a_document_says():
    document = {"edges": [0.25, 1e-7, 3], "values": ["é", None], "scale": {"of": True}}
    text = CHECKED.encode(document).encode()
    for bit in range(8 * len(text)):
        flipped = bytearray(text)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            assert CHECKED.decode(bytes(flipped), ORIGIN) == document
        except UserError as error:
            assert isinstance(error, Damaged) or "format version" in str(error)


def test_a_document_may_be_laid_out_anew():
    text = json.dumps(json.loads(CHECKED.encode({"name": "é"})), indent=4, ensure_ascii=False)
    assert CHECKED.decode(text, ORIGIN) == {"name": "é"}


def test_a_damaged_line_of_the_log_is_left_out(tmp_path, caplog):
    (tmp_path / "log").write_bytes(b'{"version": 1, "st\xff\n{"version": 1, "stop": 2}\n{"version": 1, "step": 3}\n')
    assert read_journal(locate(tmp_path / "log")) == [{"step": 3}]
    assert "2 damaged line(s)" in caplog.text
