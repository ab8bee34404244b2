import pandas as pd
import pytest

from m2a.data.labels import Labels
from m2a.data.limits import MAX_CELL_CHARACTERS, MAX_IDS_A_CELL
from m2a.data.lists import check_separator, id_lists, warn_of_lists
from m2a.data.tables import from_frame, read_table


def column(*values):
    return pd.DataFrame({"genre": values}, dtype=object)


@pytest.mark.parametrize(
    ("cell", "separator", "names"),
    [
        (" war | drama||war |", "|", ("drama", "war")),
        ("sci fi, 007,7", ",", ("007", "7", "sci fi")),
        ("a  b", " ", ("a", "b")),
        ("a.b", ".*", ("a.b",)),
        ("a|b", None, ("a|b",)),
        ('["a|b", " c ", "", null, NaN, 7, 7.0, "7", true]', "|", ("7", "a|b", "c", "true")),
        ('["e\\u0301","é"]', ",", ("é",)),
        ("['a', \"it's\", 3, None]", ",", ("3", "a", "it's")),
        ("[deleted]", "|", ("[deleted]",)),
        ("[a]|[b]", "|", ("[a]", "[b]")),
        ("(a),(b, c)", "|", ("(a),(b, c)",)),
        ("(no genres listed)", "|", ("(no genres listed)",)),
        *((cell, "|", ()) for cell in ("", " | ", "[]", "[null]")),
    ],
)
def test_a_cell_gives_its_distinct_ids(cell, separator, names):
    assert id_lists(column(cell), "genre", separator) == [names]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        *((cell, "inside its list") for cell in ('["a", ["b"]]', '[{"id": 1}]', "[('a', 1)]")),
        *((cell, "write it as JSON") for cell in ("['a' 'b']", "[1 2]", "[a, b]", "{a,b}", '["a", "b', '{"a": 1}')),
        *((cell, "write it as JSON") for cell in ("(1, 2)", "(1,)", "('a',)", 'c("a", "b")', "c(1, 2)")),
        pytest.param("[" * 400_000 + "]" * 400_000, "write it as JSON", id="deep"),
        pytest.param("[" + "a," * (MAX_CELL_CHARACTERS // 3) + "]", "write it as JSON", id="wide"),
        pytest.param(",".join(map(str, range(MAX_IDS_A_CELL + 1))), "1,025 ids; the limit is 1,024", id="long"),
    ],
)
def test_what_is_no_list_of_ids_is_refused_with_its_row(cell, cause):
    with pytest.raises(ValueError, match=f"row 1: the 'genre' .*{cause}"):
        id_lists(column("a", cell), "genre", ",")


def test_every_format_gives_the_same_lists(tmp_path):
    table = column(["b", "a"], [], None, ["a"]).assign(text="t", numbers=[[2, 1], [], None, [1, None]])
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "a.parquet")
    table.to_csv(tmp_path / "a.csv")
    table.to_excel(tmp_path / "a.xlsx", index=False)
    frames = [from_frame(frame, "a frame") for frame in (table, pd.read_parquet(tmp_path / "a.parquet"))]
    for read in (*frames, *(read_table(path, ["genre"]) for path in tmp_path.iterdir())):
        assert id_lists(read, "genre", None) == [("a", "b"), (), (), ("a",)]
        assert id_lists(read, "numbers", None) == [("1", "2"), (), (), ("1",)]


def test_a_missing_or_wrong_separator_is_noticed(caplog):
    for separator in (None, "|"):
        with pytest.raises(ValueError, match=r"row 1: .* give --list-separator ';'"):
            check_separator(column("a", "a; b"), "genre", separator)
    check_separator(column("a|b", "crime, true"), "genre", "|")
    check_separator(column('["a", "b"]', '["crime, true"]'), "genre", None)
    warn_of_lists(column("[deleted]", "a|b"), "genre")
    assert not caplog.records
    check_separator(column('["a", "b"]', "a|b"), "genre", None)
    check_separator(column("a b"), "genre", None)
    assert ["--list-separator" in message for message in caplog.messages] == [True, True]


def test_a_list_is_no_label_unless_a_saved_run_has_it_as_a_class():
    table = column("1", "2", "[1, 2]", "[1, 2]")
    for task in ("classification", "regression"):
        with pytest.raises(ValueError, match=r"row 2: the label '\[1, 2\]' is a list"):
            Labels.fit(table, "genre", task)
    with pytest.raises(ValueError, match="is a list"):
        Labels(("1", "2")).encode(table, "genre")
    assert Labels(("1", "2", "[1, 2]")).encode(table, "genre").tolist() == [0, 1, 2, 2]


@pytest.mark.parametrize("bins", [("(5,10]", "[0,5]"), ("[0, 5)", "[5, 10]")])
def test_a_closed_interval_among_half_open_ones_is_a_class(bins):
    assert Labels.fit(column(*bins), "genre", "classification").names == bins
