"""Tables of what a language model writes: their spaces count, and their columns are found by name."""

import pytest

from m2a.data.corpora import read_either, read_rows


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('prompt,completion\nOnce upon a, time\n\n" a\n b",  c\n', [["Once upon a", " time"], [" a\n b", "  c"]]),
        ('prompt;completion\r\n a; "b"\r\nc; "d; e"\r\n', [[" a", "b"], ["c", "d; e"]]),
        ('prompt, completion\na, b\nc, " d"\n', [["a", "b"], ["c", " d"]]),
    ],
    ids=["pandas", "spaces before quotes", "spaces as layout"],
)
def test_leading_spaces_are_kept_on_request(content, expected, tmp_path):
    (path := tmp_path / "pairs.csv").write_bytes(content.encode())
    assert read_rows(path, ["prompt"], keep_spaces=True).to_numpy().tolist() == expected
    assert not read_rows(path, ["prompt"])["completion"].iloc[0].startswith(" ")


@pytest.mark.parametrize("title", ["", "Our pairs\n"])
def test_a_cell_with_a_columns_name_is_no_header(title, tmp_path):
    (path := tmp_path / "pairs.csv").write_text(f"{title}prompt,completion,kind\na,b,text\nc,d,code\n")
    table, found = read_either(path, [("text",), ("prompt", "completion"), ()], [])
    assert found == ("prompt", "completion") and table["kind"].tolist() == ["text", "code"]
