import pytest

from m2a.data.corpora import read_rows


def test_fdu_mtl_with_its_published_faults(tmp_path):
    (tmp_path / "MR.task.train").write_bytes("1\tcafé \x85 noir \n0\t\n".encode("latin-1"))
    (tmp_path / "books.task.train").write_text('0\t"dull\tbook\n')
    (tmp_path / "books.task.unlabel").write_text("some text\n")
    with pytest.raises(ValueError, match=r"MR\.task\.train, line 1.*--encoding"):
        read_rows(tmp_path, part="train")
    rows = read_rows(tmp_path, ["domain", "label", "text"], encoding="latin-1", part="train").to_numpy().tolist()
    assert rows == [["MR", "1", "café \x85 noir"], ["MR", "0", ""], ["books", "0", '"dull\tbook']]
    assert read_rows(tmp_path, part="unlabel").to_numpy().tolist() == [["books", "", "some text"]]
    with pytest.raises(ValueError, match="no FDU-MTL files"):
        read_rows(tmp_path, part="test")


def test_tang(tmp_path):
    path = tmp_path / "imdb.train.txt.ss"
    path.write_text("ur01/\t\t\\tt02\t\t10\t\tgood . <sssss> very good .\n")
    assert read_rows(path).to_dict("records") == [
        {"user": "ur01/", "product": "\\tt02", "label": "10", "text": "good . very good ."}
    ]
    path.write_text("a\tb\t1\ttext\n")
    with pytest.raises(ValueError, match="line 1: expected user, product, rating and text"):
        read_rows(path)
