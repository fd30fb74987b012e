"""Columns in which each record has a bag of ids."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import budwood as bw
from budwood.data.files import blocks
from budwood.tables.ids import as_ids, flatten_bags

GENRES = [["Action", "Sci-Fi"], [], ["(no genres listed)"]]
WORDS = (list[str], "|")


def read(cells, kind):
    pd.DataFrame({"id": range(len(cells)), "bag": cells}).to_csv("a.csv", index=False)
    return bw.records("a.csv", columns={"bag": kind})[:]["bag"]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["Action|Sci-Fi", "", "(no genres listed)"], WORDS),
        ([" Action | Sci-Fi |", " | ", "|(no genres listed)\xa0"], WORDS),
        (["Action, Sci-Fi,", "", "(no genres listed)"], (list[str], ",")),
        (["Action,Sci-Fi", "", "(no genres listed)"], (list[str], ", ")),
        (GENRES, WORDS),
        (GENRES, (list[str], ",")),
        ([np.array(each) for each in GENRES], list[str]),
        (['["Action", null, "Sci-Fi"]', "nan", '["(no genres listed)"]'], list[str]),
    ],
    ids=str,
)
def test_bags_of_text_as_people_save_them(cells, kind):
    assert read(cells, kind) == GENRES


def test_items_stay_as_they_were_written():
    bags = [["it's", 'say "a, b"', "back\\slash", "both ' and \"", "ü"], ["007", " a ", ""]]
    assert read(bags, list[str]) == bags
    parquet.write_table(pa.table({"bag": bags}), "a.parquet")
    assert bw.records("a.parquet", columns={"bag": list[str]})[:] == {"bag": bags}
    assert read([r'["\ud83d\ude00"]'], list[str]) == [["😀"]]
    assert read(["NA", "[old]|007", "[old]"], WORDS) == [["NA"], ["[old]", "007"], ["[old]"]]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.parquet"])
def test_ids_that_look_alike_reach_a_table_as_they_were_written(name):
    ids = ["007", "7", "7.0", "+7", "1e3", "1000", "NA", "nan", "None", "true", "True", ""]
    frame = pd.DataFrame({"id": ids, "bag": [[each, "x"] for each in ids]})
    if name == "a.parquet":
        parquet.write_table(pa.table(frame.to_dict("list")), name)
    else:
        frame.to_csv(name, sep="," if name == "a.csv" else "\t", index=False)
    batch = bw.records(name, columns={"id": str, "bag": list[str]})[:]
    assert batch == frame.to_dict("list")
    flat_ids, _ = flatten_bags(batch["bag"])
    assert len(set(as_ids(batch["id"])) & set(flat_ids)) == len(ids)


def test_bags_of_whole_numbers():
    bags = [[12, 7, -99], [], [2**64 - 1], []]
    assert read([" 12  7\t-99 ", "", str(2**64 - 1), "NA"], (list[int], " ")) == bags
    assert read(bags, list[int]) == bags
    assert read([np.arange(40)], list[int]) == [list(range(40))]  # numpy breaks the line.


@pytest.mark.parametrize(
    ("cells", "kind", "message"),
    [
        (["1 2", "3 x"], (list[int], " "), r"line 3: 'bag' is '3 x', which is not a list\[int\]"),
        (["1_000"], (list[int], " "), r"which is not a list\[int\]"),
        (["1|2", str(2**64)], (list[int], "|"), "line 3.*over 64 bits"),
        (["a;b"], list[str], r"line 2.*give columns={'bag': \(list\[str\], ';'\), ...}"),
        (["a,b", "c"], WORDS, r"no cell of 'bag' has the separator '\|', but some have ','"),
        ([np.arange(2000)], (list[str], " "), "a list that cannot be read"),
        ([("a", "b")], (list[str], ","), "a list that cannot be read"),
        (["{a,b}"], (list[str], ","), "a list that cannot be read"),
        (["1", "12 7 99"], None, r"give \(list\[int\], ' '\) to read it as bags"),
    ],
)
def test_a_doubtful_cell_is_refused_with_its_cure(cells, kind, message):
    with pytest.raises(ValueError, match=message):
        read(cells, kind)


@pytest.mark.parametrize("kind", [list, "|", (str, "|"), (list[str], ""), list[float]], ids=str)
def test_a_wrong_declaration_shows_the_right_one(kind):
    with pytest.raises(TypeError, match=r'as in \(list\[str\], "\|"\), but it gives .bag.'):
        read(["a"], kind)


def test_the_files_delimiter_as_separator_needs_quotes():
    columns = {"bag": WORDS, "note": str}
    Path("quoted.csv").write_text('bag|note\n"a|b"|\n')
    assert bw.records("quoted.csv", columns=columns)[:] == {"bag": [["a", "b"]], "note": [""]}
    Path("bare.csv").write_text("bag|note\na|b|\n")
    with pytest.raises(ValueError, match=r"line 2: it has 3 cells.*a cell with '\|' needs quotes"):
        bw.records("bare.csv", columns=columns)


def test_parquet_gives_the_same_bags_and_a_null_is_no_item():
    table = {
        "words": [["Action", None, "Sci-Fi"], None, ["(no genres listed)"]],
        "cells": ["Action|Sci-Fi", None, "(no genres listed)"],
        "numbers": pa.array([[2**64 - 1, None], [], [3]], pa.large_list(pa.uint64())),
        "pairs": pa.array([["1", "2"], None, ["3", None]], pa.list_(pa.string(), 2)),
        "nothing": [[], None, []],
        "floats": [[1.0], [], []],
    }
    parquet.write_table(pa.table(table), "a.parquet", row_group_size=2)
    try:
        parquet.ParquetFile("a.parquet").read(use_threads=False)
    except pa.ArrowInvalid:
        pytest.skip("this pyarrow cannot read a null among lists of a fixed size")
    columns = {"words": list[str], "cells": WORDS}
    columns |= dict.fromkeys(["numbers", "pairs", "nothing"], list[int])
    assert bw.records("a.parquet", columns=columns)[:] == {
        "words": GENRES,
        "cells": GENRES,
        "numbers": [[2**64 - 1], [], [3]],
        "pairs": [[1, 2], [], [3]],
        "nothing": [[], [], []],
    }
    for name, message in {"floats": "items are floats", "words": "parse"}.items():
        with pytest.raises(ValueError, match=rf"{name}.*cannot be read as list\[int\].*{message}"):
            bw.records("a.parquet", columns={name: list[int]})


def test_bags_of_one_length_from_several_blocks_are_lists_of_the_batchs_own(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_RECORDS", 2)
    Path("a.csv").write_text("bag\n1 2\n3 4\n5 6\n")
    data = bw.records("a.csv", columns={"bag": (list[int], " ")})
    data[[2, 0]]["bag"][0].append(0)
    assert data[[2, 0]] == {"bag": [[5, 6], [1, 2]]}
    assert data[[]] == {"bag": []}


def test_the_declaration_is_part_of_the_datas_identity(capsys):
    Path("a.csv").write_text("bag\n1 2\n")
    kinds = [str, (list[str], " "), (list[int], " "), (list[str], "|")]
    for revision, kind in enumerate(kinds, start=1):
        args = {"data": bw.records("a.csv", columns={"bag": kind})}
        options = {"path": "run", "backend": "inline", "minimize": "y", "quiet": True}
        bw.tune(lambda config, data: 1, {"x": bw.grid([1])}, args=args, **options)
        assert (f"to {revision}" in capsys.readouterr().err) == (revision > 1)
