import pytest

import jaxlm

LINES = [f"line {n}" for n in range(100)]


def split(text=LINES, **options):
    return [part.lines() for part in jaxlm.split_text(text, **options)]


def test_a_split_is_a_seeded_partition():
    parts = split([*LINES, "", " "], valid=0.2, test=0.05)
    assert [len(part) for part in parts] == [75, 20, 5]
    assert sorted(line for part in parts for line in part) == sorted(LINES)
    assert parts == split(valid=0.2, test=0.05) != split(valid=0.2, test=0.05, seed=1)


def test_splits_are_written_to_files(tmp_path):
    (corpus := tmp_path / "corpus").write_text("\n".join(LINES))
    with pytest.raises(jaxlm.InputError, match="`test` is 1"):
        jaxlm.split_files(corpus, tmp_path / "new", test=1)
    with pytest.raises(jaxlm.InputError, match="Cannot read"):
        jaxlm.split_files(tmp_path / "absent", tmp_path / "new")
    assert [*tmp_path.iterdir()] == [corpus]
    written = jaxlm.split_files(corpus, tmp_path / "new", seed=1)
    assert [*written.values()] == [80, 10, 10]
    assert [jaxlm.read_text(path).lines() for path in written] == split(seed=1)


def test_small_splits():
    assert [len(part) for part in split(LINES[:3])] == [1, 1, 1]
    assert [len(part) for part in split(LINES[:3], test=0)] == [2, 1, 0]
    with pytest.raises(jaxlm.InputError, match="leaves none to train on"):
        split(LINES[:2])
