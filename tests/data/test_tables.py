import gzip
import json

import pandas as pd
import pytest

from m2a.data.tables import MAX_CELL_CHARACTERS, cells, read_table, write_table

NAMES = ("user id", "stars", "text")
ROWS = [["007", "4", 'café, "so" good; yes'], ["NA", "", "two\nlines"], ["1e5", "2", "null"]]
CLEAN = 'user id,stars,text\n007,4,"café, ""so"" good; yes"\nNA,,"two\nlines"\n1e5,2,null\n'


def read(tmp_path, content, name="data.csv", **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    table = read_table(path, NAMES, **options)
    return [list(row) for row in zip(*(cells(table, name) for name in NAMES), strict=True)]


def saved_with(separator):
    return pd.DataFrame(ROWS, columns=NAMES).to_csv(sep=separator, index=False)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        saved_with(";"),
        saved_with("\t"),
        saved_with("|"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("user id,stars,text", " User_ID , STARS,Text "),
        "Reviews, March\nstars,,\n\n" + CLEAN,
        "sep=;\n" + saved_with(";"),
        CLEAN.replace("\nNA", "\n\n,,\nNA") + "\n\n",
        CLEAN.replace("007,4,", "007, 4, "),
        CLEAN.replace("null", "null,,"),
        CLEAN.replace("1e5", "user id,stars,text\n1e5"),
        CLEAN.replace("é", "e\u0301"),
    ],
)
def test_files_as_people_save_them_give_the_clean_rows(tmp_path, content):
    assert read(tmp_path, content) == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding):
    with pytest.raises(ValueError, match=r"line \d: not utf-8 text.*--encoding"):
        read(tmp_path, CLEAN.encode(encoding))
    assert read(tmp_path, CLEAN.encode(encoding), encoding=encoding) == ROWS


@pytest.mark.parametrize("zipped", ["", ".gz"])
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet"])
def test_every_format_is_written_and_read(tmp_path, suffix, zipped):
    path = tmp_path / f"out{suffix}{zipped}"
    write_table(pd.DataFrame(ROWS, columns=NAMES), path)
    assert read_table(path, NAMES).to_numpy().tolist() == ROWS
    assert path.read_bytes().startswith(gzip.compress(b"")[:2]) == bool(zipped)


def test_typed_formats_give_the_cells_of_a_csv(tmp_path):
    records = [{"user id": 7, "stars": 4.0, "text": "a\u2028b"}, {"user id": None, "stars": 2.5, "text": "c"}]
    expected = [["7", "4", "a\u2028b"], ["", "2.5", "c"]]
    assert read(tmp_path, "\n".join(json.dumps(r, ensure_ascii=False) for r in records), "a.jsonl") == expected
    assert read(tmp_path, pd.DataFrame(records).to_parquet(), "a.parquet") == expected


def test_a_tsv_of_one_column_keeps_its_commas_and_line_breaks(tmp_path):
    texts = ["good, but long", "two\nlines", "fine,"]
    write_table(pd.DataFrame({"text": texts}), tmp_path / "a.tsv")
    assert cells(read_table(tmp_path / "a.tsv", ["text"]), "text") == texts


def test_a_stray_quote_in_unquoted_tsv_swallows_no_row(tmp_path):
    content = 'user id\tstars\ttext\na\t1\t"opens\nb\t2\tcloses"\n'
    assert read(tmp_path, content, "a.tsv") == [["a", "1", '"opens'], ["b", "2", 'closes"']]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("Title\nuser id;score;text\na;1;b", "a.csv", "no column 'stars'; its columns are 'user id', 'score', 'text'"),
        ("a;b\n1;2\n", "a.csv", "no column 'user id'; its columns are 'a', 'b'"),
        (CLEAN + "a,1,one, two\n", "a.csv", "line 6: 4 cells"),
        (CLEAN + "a,1\n", "a.csv", "line 6: 2 cells"),
        (CLEAN + 'a,1,"open\nb,2,c\n', "a.csv", "line 6: a cell's quotes"),
        ("user id,stars,text,text\na,1,b,c", "a.csv", "2 columns called 'text'"),
        ("user id,stars,text\n", "a.csv", "no rows"),
        ("", "a.csv", "no header"),
        ("{}\n[1]", "a.jsonl", "line 2: expected one JSON object"),
        (CLEAN, "a.parquet", "not a Parquet file"),
        (CLEAN, "a.csv.gz", "not a whole gzip file"),
        pytest.param(gzip.compress(b"")[:10] + b"\xff" * 20, "a.csv.gz", "not a whole gzip file", id="damaged"),
        ('{"text": "\\ud83d\\ude00"}\n{"text": "cut \\ud83d"}', "a.jsonl", "line 2: .* is half of a character"),
        (CLEAN, "a.xlsx", "ends in .csv"),
        pytest.param(
            CLEAN + "a,1," + "x" * (MAX_CELL_CHARACTERS + 1), "a.csv", "line 6.*limit is 1,000,000", id="long"
        ),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, content, name, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, name)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    texts = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", " =1", "-1.5", "-", "a=b"]
    write_table(pd.DataFrame({"=head": texts, "p": -0.5}), tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert written["'=head"].tolist() == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert set(written["p"]) == {"-0.5"}
