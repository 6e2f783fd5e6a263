"""The one reader of files of records, through prompt files and `eval`. tests/training/test_data.py has training's."""

import csv
import datetime
import gzip
import io
import json
import os
import random

import pyarrow.parquet as pq
import pytest

from jaxllm.analysis.perplexity import read_documents
from jaxllm.batch.prompts import read_prompt_file
from jaxllm.data import records
from tests.support.models import refused
from tests.support.record_files import FILES, as_csv, as_table

pytestmark = pytest.mark.filterwarnings("error")
TEXTS = ['野家, "a"; b', "c\nd", "007", "[1, 2]", "e\u2028f"]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def prompts(path):
    return list(read_prompt_file(path).values())


def texts(path, **options):
    return [record.value["text"] for record in records.read_records(path, **options)]


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_prompts_and_documents(write, name):
    rows = [{"prompt": text, "max_new_tokens": 3, "id": "01"} for text in TEXTS]
    assert prompts(write(name, FILES[name](rows))) == rows
    rows = [{"text": text, "id": "01"} for text in TEXTS]
    assert list(read_documents(write(name, FILES[name](rows))).values()) == TEXTS


def test_plain_text_may_be_compressed_joined_or_a_pipe(write):
    path = write("a.txt.gz", gzip.compress("\ufeffa, b\r\n\r\n\ufeffc".encode()))
    assert prompts(path) == [{"prompt": "a, b"}, {"prompt": "c"}]
    assert list(read_documents(write("b.txt.gz", gzip.compress(b"a\r\nb"))).values()) == ["a\nb"]
    with refused("compressed without a suffix"):
        prompts(write("a.jsonl", gzip.compress(b'{"prompt": "a"}')))
    reading, writing = os.pipe()
    os.write(writing, "a\nb".encode("utf-16"))
    os.close(writing)
    assert prompts(type(path)(f"/dev/fd/{reading}")) == [{"prompt": "a"}, {"prompt": "b"}]
    os.close(reading)


@pytest.mark.parametrize("piece", [1, 2, 3, 5, 2**16])
def test_an_array_holds_whatever_jsonl_can(write, monkeypatch, piece):
    monkeypatch.setattr(records, "_PIECE", piece)
    items = [{"hash": 2**64 - 1, "a": float("-inf"), "b": "\ud83dA 😀 ]", "c": [1.5e-7, None, True]}, 1234.5, "s"]
    read = [x.value for x in records.read_records(write("a.json", json.dumps(items, indent=1)))]
    assert [read[0], *map(json.loads, read[1:])] == items
    assert not list(records.read_records(write("a.json", "[ \n]\n")))


def test_prompts_in_an_array_may_be_texts_or_ids(write):
    given = '["a", [1, 2], {"prompt": "b", "top_p": NaN}]'
    assert prompts(write("a.json", given)) == [{"prompt": "a"}, {"prompt": [1, 2]}, {"prompt": "b"}]


def test_a_tables_cells_become_options_and_notes(write):
    chat = [{"role": "user", "content": "a"}]
    names = ("Prompt", "Messages", "Temperature", "stop", "ignore_eos", "n", "Note")
    rows = [("12", "", "0.5", "12", "TRUE", "", "007"), ("", chat, "", ["a", "b"], "", "2", "")]
    assert prompts(write("a.csv", as_csv([dict(zip(names, row, strict=True)) for row in rows]))) == [
        {"prompt": "12", "temperature": 0.5, "stop": "12", "ignore_eos": True, "Note": "007"},
        {"messages": chat, "stop": ["a", "b"], "n": 2, "Note": ""},
    ]
    table = as_table([{"prompt": [1, 2], "top_p": float("nan"), "day": datetime.date(2020, 2, 29)}], pq.write_table)
    assert prompts(write("a.parquet", table)) == [{"prompt": [1, 2], "day": "2020-02-29"}]


def test_a_lone_column_keeps_its_commas(write):
    path = write("a.csv", '\ufefftext\r\nHallo, Frau Weber,\r\n"3,50; ""gut"""\r\ntext\r\n')
    assert texts(path) == ["Hallo, Frau Weber,", '3,50; "gut"', "text"]


def test_no_text_is_lost_to_the_header(write):
    with refused("line 2: .*would be lost"):
        texts(write("a.csv", "text,\nHallo, Frau Weber\n"))
    with refused("line 1: .*a quote in the header"):
        texts(write("a.csv", 'text,"note\na,5 inch"\nb,c\n'))


def test_joined_spreadsheets_lose_their_later_headers(write):
    assert texts(write("a.csv", '\ufeffid,text\n1,a\n\ufeff"text",id\nb,2\n')) == ["a", "b"]
    assert texts(write("a.csv", "\ufefftext\na\n\ufefftext\nb\n")) == ["a", "b"]


def test_a_stored_run_keeps_its_rows(write):
    assert texts(write("a.csv", "text\na,\n"), old_csv=True) == ["a"]
    assert texts(write("a.tsv", 'id\ttext\n1\t"a\n2\tb"\nid\ttext\n'), old_csv=True) == ["a\n2\tb", "text"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,prompt\n1,"a\n2,b\n'),
        ("a.csv", 'id,prompt\n1,"a\n2,"b"\n'),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n3,5 inch"\n'),
        ("a.csv", 'prompt\n"a\nb "c" d\n'),
        ("a.tsv", 'prompt\tnote\n"a\tx\nb"\ty\n'),
        ("a.tsv", 'note\tprompt\nx\t"a\n\ny\tb\nz\tc"\n'),
    ],
)
def test_a_stray_quote_is_refused(write, name, content):
    with refused(f"{name}, line 2: not valid CSV .*quote"):
        prompts(write(name, content))


@pytest.mark.parametrize("content", ['prompt\n"a\nb"\n', 'note,prompt\nx,"a\ny,b"\n'])
def test_a_cell_that_may_hold_rows_is_named(write, content):
    with pytest.warns(UserWarning, match="1 of the records .*stray quote.*line 2"):
        assert len(prompts(write("a.csv", content))) == 1


def test_whatever_a_csv_writer_quotes_is_read_back(write):
    rng, text = random.Random(0), io.StringIO()
    cells = ["x" + "".join(rng.choices('a,;"\n \t', k=8)) for _ in range(300)]
    csv.writer(text).writerows([("note", "text"), *zip(cells[::-1], cells, strict=True)])
    assert texts(write("a.csv", text.getvalue())) == cells
