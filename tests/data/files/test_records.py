import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch._dynamo  # The fork server of each run would otherwise spend seconds on this import.

import budwood as bw
from budwood.data.files import binary, blocks, delimited
from budwood.torch import Embedding, backward

PLAIN = 'id,size,name\n1,0.5,"a, ""b"""\n-2,2,"two\n\nlines"\n3,1e3,é\n'
EXPECTED = {"id": [1, -2, 3], "size": [0.5, 2, 1000], "name": ['a, "b"', "two\n\nlines", "é"]}
SEMICOLONS = 'id;size;name\n1;0,5;"a, ""b"""\n-2;2;"two\n\nlines"\n3;1e3;é\n'


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_RECORDS", 2)
    monkeypatch.setattr(binary, "BLOCK_BYTES", 80)


def read(content, **options):
    Path("data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    batch = bw.records("data.csv", **options)[:]
    return {name: own if isinstance(own, list) else own.tolist() for name, own in batch.items()}


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN,
        "\ufeff\ufeff" + PLAIN,
        SEMICOLONS,
        "\ufeffsep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        re.sub(r'(?<=[e"é])\n', "\r\n", PLAIN),
        re.sub(r'(?<=[e"é])\n', "\r", PLAIN),
        "\n \n" + re.sub(r'(?<=[e"é])\n', ",,\n\n,,,,\n", PLAIN),
        PLAIN.replace("id,size,name", '"id", size ,name').replace("1,0.5,", " 1, 0.5 , ").rstrip(),
    ],
)
def test_csv_as_people_save_it(text):
    assert read(text) == EXPECTED


def test_the_type_of_a_column_comes_from_all_of_it():
    found = read("a,b,c,d\n1,1,TRUE,x\n2,2,false,\n2.5,NA,true,y\n")
    assert repr(found) == repr(
        {
            "a": [1.0, 2.0, 2.5],
            "b": [1.0, 2.0, np.nan],
            "c": [True, False, True],
            "d": ["x", "", "y"],
        }
    )
    assert read('size 5",0\n1,2\n', columns=['size 5"', "0"]) == {'size 5"': [1], "0": [2]}
    assert read('a\nx\n""\n\ny\n') == {"a": ["x", "", "y"]}
    assert read(f"a\n1\n{2**64 - 1}\n") == {"a": [1, 2**64 - 1]}
    assert read("a;b;c\n007;1,250;x\n", columns={"a": str, "b": float}) == {
        "a": ["007"],
        "b": [1.25],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no records"),
        ("1,2\n3,4\n", "line 1: the file must begin with the names"),
        ("ash,1.5\nelm,2\n", "must begin with the names of its columns, but has '1.5'"),
        ("a\n7\n007\n", "line 3: 'a' is '007', which would lose its zeros"),
        ("a\n7\n1.23457E+18\n", "that a spreadsheet has rounded"),
        ("a\tb\n1.234\t1\n950\t1\n", "may be a fraction"),
        ("Ratings\na,b\n1,2\n", "line 2: it has 2 cells, but line 1 names 1"),
        ("a,b\n1,2\n\n3\n", "line 4: it has 1 cells"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        ('a,b\n1,"open\n2,3\n', "quotation mark"),
        ("a\n1\n2\n3\nfour\n", "line 5: 'a' is 'four', where numbers are expected"),
        ('a,b\n"1,234.5",1\n', "line 2: 'a' is '1,234.5', a formatted number"),
        ("a;b\n1.234;1\n", "may be a fraction or have a thousands separator"),
        (f"a,b\n{2**60},1\n,2\n", "line 3: .* would lose digits"),
        ("a\né\n".encode("cp1252"), "line 2: the text is not UTF-8"),
        (PLAIN.encode("utf-16"), "not UTF-8"),
        ("a,b\n1,2".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_csv_file_is_refused_with_the_cause(content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize(("cell", "number"), [("1e3", 1000), ("+49", 49), ("-007", -7)])
def test_a_number_that_may_be_an_id_is_read_with_a_warning(cell, number):
    with pytest.warns(match=f"line 3: 'a' is '{re.escape(cell)}', .* If it is an id, give columns"):
        assert read(f"a\n7\n{cell}\n") == {"a": [7, number]}


def test_text_ids_that_pandas_has_saved_as_floats_are_read_with_a_warning():
    with pytest.warns(match="line 3: 'a' is '7.0', .* another id than '7'"):
        assert read("a,b\n,1\n7.0,1\n", columns={"a": str}) == {"a": ["", "7.0"]}


@pytest.mark.filterwarnings("error")
def test_numbers_that_are_no_ids_need_no_warning():
    assert read("a\n1.0\n1.1\n", columns={"a": str}) == {"a": ["1.0", "1.1"]}
    batch = read("a,b,c\n+1,1e3,1e3\n-1,1e-3,1\n", columns={"a": None, "b": None, "c": float})
    assert batch == {"a": [1, -1], "b": [1000, 0.001], "c": [1000, 1]}


def test_a_byte_that_is_not_utf_8_is_found_far_into_the_file():
    with pytest.raises(ValueError, match="line 5002: the text is not UTF-8"):
        read(("a,b\r\n" + "x,1\r\n" * 5000 + "é,1\r\n").encode("cp1252"))


def test_a_long_cell_is_read_and_the_csv_module_keeps_its_limit():
    limit = csv.field_size_limit()
    cell = "x" * (limit + 1)
    assert read(f"a\n{cell}\n") == {"a": [cell]}
    assert csv.field_size_limit() == limit


def write(kind, ids, name="data"):
    frame = pd.DataFrame({"id": ids, "half": ids / 2})
    if kind == "csv":
        frame.to_csv(f"{name}.csv")
    elif kind == "parquet":
        frame.to_parquet(f"{name}.parquet", row_group_size=5)
    else:
        np.save(f"{name}.npy", frame.to_records(index=False))


@pytest.mark.parametrize("kind", ["csv", "parquet", "npy"])
def test_a_pass_has_each_record_once_and_reads_each_block_once(monkeypatch, kind):
    Path("data").mkdir()
    write(kind, np.arange(23), "data/a")
    write(kind, np.arange(23, 40), "data/b")
    reader, reads = {"csv": delimited.Csv, "parquet": binary.Parquet, "npy": binary.Npy}[kind], []
    monkeypatch.setattr(
        reader, "read", lambda *own, read=reader.read: reads.append(own) or read(*own)
    )
    seen = []
    for batch in bw.batches(bw.records("data"), batch_size=3):
        assert list(batch.data) == ["id", "half"]
        assert batch.data["id"].tolist() == (2 * batch.data["half"]).tolist() == batch.ids.tolist()
        seen += batch.ids.tolist()
    assert sorted(seen) == list(range(40)) != seen and len(reads) == len(set(reads))


@pytest.mark.parametrize(
    "strategy", [bw.AllReduce(), bw.ParameterServer(), bw.ParameterServer(mode="async")]
)
def test_workers_share_a_file(train, strategy):
    write("csv", np.arange(40))

    def fn(config, data):
        model = Embedding(1, optimizer="sgd", std=0)
        optimizer = torch.optim.SGD(model.parameters(), 4)
        for _ in bw.steps(2, model=model, optimizer=optimizer):
            for batch in bw.batches(data, batch_size=4):
                backward(model, lambda rows: -model(rows["id"]).mean(), batch)
                optimizer.step()

    job = train(fn, args={"data": bw.records("data.csv")}, workers=2, cpus=0.2, strategy=strategy)
    assert job.checkpoint.load()["model"]["weight"].flatten().tolist() == [2] * 40


def test_plain_arrays_and_mistakes():
    np.save("x.npy", np.arange(60.0).reshape(20, 3))
    data = bw.records("x.npy")
    [batch] = bw.batches((data, np.arange(20)), batch_size=20)
    assert batch.data[0][:, 0].tolist() == (3 * batch.data[1]).tolist()
    np.save("x.npy", np.arange(3))
    with pytest.raises(RuntimeError, match="has changed since"):
        data[:]
    with pytest.raises(TypeError, match=r"give bw.records\('x.npy'\)"):
        bw.batches("x.npy", batch_size=1)
    with pytest.raises(ValueError, match=r"no column 'sise'.*Did you mean 'size'"):
        read(PLAIN, columns=["sise"])
    pd.DataFrame({"id": pd.array([1, None], "Int64")}).to_parquet("gaps.parquet")
    with pytest.raises(ValueError, match=r"'id' of .* has missing values"):
        bw.records("gaps.parquet")
    assert bw.records("gaps.parquet", columns={"id": str})[:] == {"id": ["1", None]}
    pd.DataFrame({"kind": pd.Categorical(["a", None]), "x": [1, 1.5]}).to_parquet("odd.parquet")
    assert bw.records("odd.parquet")[:]["kind"] == ["a", None]
    np.save("odd.npy", np.array([(1.5,)], [("x", float)]))
    for name in ("odd.parquet", "odd.npy"):
        with pytest.raises(ValueError, match=r"'x'.*1\.5"):
            bw.records(name, columns={"x": int})[:]


def test_files_of_one_name_and_size_keep_their_own_positions(train):
    for folder, first in (("train", 0), ("valid", 4)):
        Path(folder).mkdir()
        np.save(f"{folder}/data.npy", np.arange(first, first + 4))

    def fn(config):
        for _ in bw.steps(2, state={}):
            for folder in ("train", "valid"):
                for batch in bw.batches(bw.records(folder), batch_size=2, count=1, shuffle=False):
                    bw.report({folder: int(batch.data[0])})

    history = train(fn, backend="inline").history
    assert [(entry["train"], entry["valid"]) for entry in history] == [(0, 4), (2, 6)]


def test_the_key_under_which_checkpoints_know_a_file_is_the_released_one():
    np.save("a.npy", np.arange(12))
    assert bw.records("a.npy").mark == "146dd72b"
