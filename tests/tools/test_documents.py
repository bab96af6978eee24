"""`append --split-json`."""

import io
import json

import pytest

from quorumlog.tools.ingest.documents import read_documents
from quorumlog.tools.ingest.lines import BadLine

from .test_lines import Pipe, bytewise

WRITTEN = (
    '{"id":12345678901234567890,"price":1.10,"note":"é \\u00e9\\ud83d\\ude00 \\" ] ,","tags":[true,null]}'.encode()
)


def documents(data):
    whole = list(read_documents(io.BytesIO(data)))
    assert list(read_documents(bytewise(data))) == whole
    return whole


def test_values_stay_as_written_less_their_white_space():
    spaced = WRITTEN.replace(b'":', b'": ').replace(b"{", b"{\r\n\t")
    assert documents(b"\xef\xbb\xbf[\n" + spaced + b",\n" + spaced + b"\n]\n") == [(2, WRITTEN), (4, WRITTEN)]
    assert documents(spaced + spaced) == [(1, WRITTEN), (2, WRITTEN)]


def test_only_the_outermost_arrays_are_split():
    found = documents(b'[[1, 2], -1.5e+10, "a"] [] [false]\n12')
    assert found == [(1, b"[1,2]"), (1, b"-1.5e+10"), (1, b'"a"'), (1, b"false"), (2, b"12")]


def test_value_goes_out_before_the_next_begins():
    assert next(read_documents(Pipe(b'{\n"a": 1\n}'))) == (1, b'{"a":1}')


def test_value_of_many_chunks_is_whole():
    rows = ["x" * 3_000_000, "y"]
    assert [json.loads(it) for _, it in read_documents(io.BytesIO(json.dumps(rows).encode()))] == rows


@pytest.mark.parametrize(
    ("chunks", "fault"),
    [
        ([b'[1,\n{"a":\n oops}\n'], "line 3 is not JSON"),
        ([b'[1,\n{"a": 1}', b""], "line 2 ends inside a JSON array"),
        ([b'1\n{"a": "b', b""], "line 2 is not JSON"),
    ],
)
def test_fault_is_named_by_its_line_without_waiting_for_more(chunks, fault):
    with pytest.raises(BadLine, match=fault):
        list(read_documents(Pipe(*chunks)))
