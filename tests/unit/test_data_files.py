"""Formats, folders, mixes and limits."""

import csv
import gzip
import hashlib
import io
import json
import subprocess
import sys
import tracemalloc
from datetime import date
from types import SimpleNamespace
from unittest import mock

import pyarrow
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from nemo_rlhf.cli.main import main
from nemo_rlhf.data import files, hub, limits
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.data.settings import RowSettings
from nemo_rlhf.data.sources import fingerprint
from nemo_rlhf.errors import UserError

CLEAN = 'prompt,completion,id\n007,NA,1\n"a, ""b""\nc\u2028d",2024-01-02,2\n'
CELLS = [("007", "NA", {"id": "1"}), ('a, "b"\nc\u2028d', "2024-01-02", {"id": "2"})]


def cells(path):
    return [(row.opening, row.reply, row.columns) for row in read_rows(str(path))]


def openings(source):
    return "".join(row.opening for row in read_rows(source))


def write_prompts(path, letters):
    path.parent.mkdir(exist_ok=True)
    return tiny.write_rows(path, [{"prompt": letter} for letter in letters])


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", CLEAN),
        ("windows.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("blank.csv", "\n" + CLEAN.replace("1\n", "1\n\n  \n") + ",,\n"),
        ("header.csv", CLEAN.replace("prompt,completion,id", "Prompt ,COMPLETION,ID")),
        ("title.csv", 'My "prompts", May\nInput,,\n\n' + CLEAN),
        ("semicolons.csv", as_csv(csv.reader(io.StringIO(CLEAN)), delimiter=";")),
        ("tabs.tsv", as_csv(csv.reader(io.StringIO(CLEAN)), delimiter="\t")),
        ("index.csv", as_csv([n or "", *row, ""] for n, row in enumerate(csv.reader(io.StringIO(CLEAN))))),
        ("packed.csv.gz", CLEAN),
    ],
)
def test_tables_as_they_are_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    assert cells(tmp_path / name) == CELLS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b'prompt\n"a\nb"\nHello, you\n', r"a\.csv:4: .*2 cells.*quotes"),
        ("a.csv", b"prompt,\nHello, you\n", r"a\.csv:2: .*header names 1"),
        ("a.csv", b"prompt,id\nHello\n", r"a\.csv:2: .*1 cells"),
        ("a.tsv", b'prompt\n"Hi" he said\n', r"a\.tsv:2: .*double each quote"),
        ("a.csv", b'prompt\nfine\n"never closed\nnext\n', r"a\.csv:3: "),
        ("a.csv", b"Hello,Hi\n", "no header"),
        ("a.csv", b"query,kind\nWhy?,question\nGo,order\n", "no header.*query,kind"),
        ("a.csv", b"prompt,Prompt\na,b\n", "two columns"),
        ("a.csv", b"prompt\ncaf\xe9\n", r"a\.csv:2: not UTF-8"),
        ("a.txt", b'{"prompt": "a"}\n', "Rename"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}')[:-9], "ended before"),
        ("a.parquet", b"prompt\n", "as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_or_damaged_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_rows(str(tmp_path / name))


def test_each_line_of_a_text_file_is_a_prompt(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeff007\r\n\r\na\u2028b, c \r\n".encode())
    assert [(row.line, row.opening) for row in read_rows(str(tmp_path / "a.txt"))] == [(1, "007"), (3, "a\u2028b, c")]


def test_verls_parquet_and_dates_print_as_json(tmp_path, capfd):
    row = {"prompt": [{"role": "user", "content": "Q"}], "reward_model": {"ground_truth": "007"}}
    parquet.write_table(pyarrow.Table.from_pylist([row | {"made": date(2024, 1, 2)}] * 40), tmp_path / "a.parquet")
    assert [one.line for one in read_rows(str(tmp_path / "a.parquet"))] == list(range(1, 41))
    with mock.patch("signal.signal"), mock.patch("nemo_rlhf.cli.main._set_up_output"), mock.patch.dict("os.environ"):
        main(["data", str(tmp_path / "a.parquet"), "data.columns.day=made"])
    assert json.loads(capfd.readouterr().out.splitlines()[0]) == row | {"day": "2024-01-02", "answer": "007"}


TEXTS = st.text(st.sampled_from(' ,;\t\n"\\[]{}07aé\u2028\x85\0🙂'), max_size=8).filter(str.strip)


@settings(max_examples=30)
@given(pairs=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5), block=st.integers(1, 90))
def test_every_format_gives_back_the_texts_that_were_written(tmp_path_factory, pairs, block):
    folder, rows = tmp_path_factory.mktemp("formats"), [{"prompt": a, "completion": b} for a, b in pairs]
    (folder / "a.jsonl").write_bytes("".join(map(files.json_line, rows)).encode())
    (folder / "a.json").write_text(json.dumps(rows, indent=1))
    (folder / "a.csv").write_bytes(as_csv([rows[0], *pairs], delimiter=",;"[block % 2]).encode())
    (folder / "a.tsv.gz").write_bytes(
        gzip.compress(('"prompt"\t"completion"\n' + as_csv(pairs, delimiter="\t")).encode())
    )
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    for path in folder.iterdir():
        assert cells(path) == [(*pair, {}) for pair in pairs]
    with mock.patch.object(files, "BLOCK", block), mock.patch.object(limits, "ROW_CHARACTERS", 250):
        assert list(files.read_json_values(str(folder / "a.json"))) == [(2 + 4 * n, row) for n, row in enumerate(rows)]


NAMES = st.sampled_from(
    [
        *("prompt", "messages", "conversations", "mask", "instruction", "instances", "input", "output", "turns"),
        *("chosen", "rejected", "completion", "ranked_replies", "system", "role", "content", "from", "value", "text"),
    ]
)
LEAVES = st.sampled_from([None, 1, "", "user", "assistant", "a b", "\n\nHuman: a\n\nAssistant:", "[INST]"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner), max_leaves=5)


@given(row=st.dictionaries(NAMES, VALUES, max_size=3))
def test_any_row_is_refused_with_its_line_or_understood_as_texts(tmp_path_factory, row):
    try:
        rows = read_rows(tiny.write_rows(tmp_path_factory.getbasetemp() / "any.jsonl", [row]))
    except UserError as error:
        assert "any.jsonl:1: " in str(error)
    else:
        assert all(one.opening.strip() and all(isinstance(text, str) for text in one.replies.values()) for one in rows)


def test_a_folder_or_a_glob_is_its_files_in_order(tmp_path):
    for name, letters in {"train-1.jsonl": "cd", "train-0.jsonl": "ab", ".cache/x.jsonl": "x"}.items():
        write_prompts(tmp_path / name, letters)
    (tmp_path / "README.md").touch()
    assert openings(str(tmp_path)) == openings(f"{tmp_path}/train*") == "abcd"
    for name, cause in {"test.jsonl": "splits: test, train", "LICENSE.txt": r"formats: \.jsonl, \.txt"}.items():
        write_prompts(tmp_path / name, "x")
        with pytest.raises(UserError, match=cause):
            read_rows(str(tmp_path))
    with pytest.raises(UserError, match="No such file"):
        read_rows(f"{tmp_path}/*.csv")
    for other, cause in {"test.jsonl": "splits: test, unnamed", "more.jsonl.zst": "zst would be left out"}.items():
        for name in ("data.jsonl", other):
            write_prompts(tmp_path / other.partition(".")[0] / name, "x")
        with pytest.raises(UserError, match=cause):
            read_rows(str(tmp_path / other.partition(".")[0]))


def test_a_mix_has_each_parts_share_in_every_stretch(tmp_path):
    small, large = write_prompts(tmp_path / "s.jsonl", "ab"), write_prompts(tmp_path / "l.jsonl", "UVWXYZ")
    assert openings([small, large]) == "abUVWXYZ"
    mixed = openings(f"[0.75*{small}, '0.25*{large}']")
    assert mixed == openings([f"3*{small}", large])
    assert [letter.isupper() for letter in mixed] == [False, False, True, False] * 2
    assert (mixed.count("a"), mixed.count("b"), len(set(mixed))) == (3, 3, 4)
    with pytest.raises(UserError, match="above 0"):
        read_rows([f"0*{small}", large])


def test_a_fingerprint_follows_contents_weights_and_columns_but_no_path(tmp_path):
    a, b = write_prompts(tmp_path / "x/a.jsonl", "a"), write_prompts(tmp_path / "x/b.jsonl", "b")
    plain, folder = RowSettings(), str(tmp_path / "x")
    prints = [fingerprint(one, plain) for one in (a, folder, [b, a], [f"2*{a}", b], [f"3*{a}", b])]
    prints += [fingerprint(a, RowSettings(columns={"x": "prompt"})), fingerprint(a, RowSettings(system="S"))]
    assert prints[0] == hashlib.sha256((tmp_path / "x/a.jsonl").read_bytes()).hexdigest()
    (tmp_path / "x").rename(tmp_path / "y")
    assert fingerprint(f"{tmp_path}/y/*.jsonl", plain) == prints[1]
    write_prompts(tmp_path / "y/b.jsonl", "c")
    assert len({*prints, fingerprint(str(tmp_path / "y"), plain)}) == 8


def test_a_pipe_has_no_fingerprint():
    """Once its rows are read it is empty, so any other rows would pass for the same."""
    with subprocess.Popen(["true"], stdout=subprocess.PIPE) as writer, pytest.raises(UserError, match="is a pipe"):
        fingerprint(f"/dev/fd/{writer.stdout.fileno()}", RowSettings())


def test_a_hub_data_set_is_the_files_of_the_split_that_is_named(tmp_path):
    splits = {name: [f"hf://datasets/o/n@abc/main/{name}.csv"] for name in ("train", "test")}
    splits["elsewhere"] = [str(tmp_path / "main/test.csv")]
    builder = mock.Mock(return_value=SimpleNamespace(config=SimpleNamespace(data_files=splits)))
    download = mock.Mock(side_effect=lambda repository, name, **_: str(tmp_path / name))
    (tmp_path / "main").mkdir()
    (tmp_path / "main/test.csv").write_text("question\n007\n")
    with (
        mock.patch.dict(sys.modules, datasets=SimpleNamespace(load_dataset_builder=builder)),
        mock.patch("huggingface_hub.hf_hub_download", download),
    ):
        assert openings("hub:o/n/main:test@v1") == "007"
        assert fingerprint("hub:o/n/main:test@v1", RowSettings()) == hashlib.sha256(b"question\n007\n").hexdigest()
        builder.assert_called_once_with("o/n", "main", revision="v1")
        download.assert_called_once_with("o/n", "main/test.csv", repo_type="dataset", revision="abc")
        for name, cause in {"hub:o/n": "splits train, test", "hub:o/n:elsewhere": "not on the Hub"}.items():
            with pytest.raises(UserError, match=cause):
                read_rows(name)
    hub.hub_files.cache_clear()


def sparse(path, start):
    """A gigabyte with no line break, which takes no room on the disk."""
    with path.open("wb") as file:
        file.write(start + b"x" * (limits.ROW_CHARACTERS + 2 * files.BLOCK))
        file.truncate(1 << 30)


def repeated_value(path):
    column = pyarrow.DictionaryArray.from_arrays([0] * 10_000, ["x" * 100_000])
    parquet.write_table(pyarrow.table({"prompt": column}), path, store_schema=False)


def one_large_value(path):
    parquet.write_table(pyarrow.table({"prompt": ["a", "x" * (limits.ROW_CHARACTERS + 1)]}), path, compression=None)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.jsonl", lambda path: sparse(path, b'{"prompt": "'), ":1: .*4,000,000 characters"),
        ("a.csv", lambda path: sparse(path, b"prompt\n"), ":2: .*4,000,000 characters"),
        ("a.txt", lambda path: sparse(path, b""), ":1: .*4,000,000 characters"),
        ("a.parquet", one_large_value, ":2: .*4,000,000 characters"),
        ("a.jsonl", lambda path: path.write_text('{"prompt": "a", "x": ' + "[" * 100 + "]" * 100 + "}"), "100 deep"),
        ("a.jsonl", lambda path: path.write_text('{"x": ' + "[" * 1_000_000), "100 deep"),
        ("a.txt.gz", lambda path: path.write_bytes(gzip.compress(b"a\n" * 500_000) * 1000), "200 times"),
        ("a.parquet", repeated_value, "200 times"),
    ],
)
def test_past_a_limit_the_refusal_takes_little_memory(tmp_path, name, write, cause):
    write(tmp_path / name)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=cause):
            read_rows(str(tmp_path / name))
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
