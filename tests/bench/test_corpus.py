import numpy as np
import pytest

from jaxlm.bench import corpus


def test_the_generated_corpus_never_changes():
    assert corpus.generate(2000).describe("")["md5"] == "de4e34c8d2c11c4dce3d036d01b77bfe"


def test_growing_redraws_three_words_in_ten_from_the_unigrams():
    small = corpus.generate(50_000)
    first, second = small.sized(2 * len(small)).stream.reshape(2, -1)
    np.testing.assert_array_equal(first, small.stream)
    np.testing.assert_array_equal(first == 0, second == 0)
    shares = np.bincount(first[first > 0]) / np.count_nonzero(first)
    changed = np.mean(first != second, where=first > 0)
    assert changed == pytest.approx(0.3 * (1 - shares @ shares), abs=0.01)
    assert np.mean(second == 1, where=second > 0) == pytest.approx(shares[1], abs=0.005)


def test_cutting_keeps_whole_sentences_and_their_words(tmp_path):
    (tmp_path / "text").write_text("<s> é  b </s>\r\n\nb c c c\nc <unk>")
    corpus.read(tmp_path / "text").save(tmp_path / "saved.npz")
    text = corpus.Corpus.load(tmp_path / "saved.npz")

    def written(part):
        return part.write(tmp_path / "out").read_text()

    assert written(text) == "é b\nb c c c\nc <word-1>\n"
    assert written(text.clipped(2)) == "é\nb\nc\n"
    assert written(text.sized(4)) == "é b\nb c c c\n"
    assert (written(text.sized(3)), text.sized(3).alphabet.size) == ("é b\n", 3)


def test_long_lines_are_split(tmp_path):
    (tmp_path / "text").write_text("\n".join("a " * words for words in (4000, 8000, 4001)))
    assert corpus.read(tmp_path / "text").lengths.tolist() == [4001, 4001, 4001, 4001, 2]
