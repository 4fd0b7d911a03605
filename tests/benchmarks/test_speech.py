from benchmarks import speech


def test_word_errors_are_edits_over_spoken_words():
    spoken = speech.Utterances(["a b c d", "e f", "g h"], [])
    assert spoken.word_error_rate(["a b c d", " e  f ", "g h"]) == 0
    assert spoken.word_error_rate(["b c d", "x e y", ""]) == (1 + 2 + 2) / 8


def test_tuning_reaches_an_edge_and_tries_no_point_twice():
    tried = []

    def error(x, y):
        tried.append((x, y))
        return abs(x - 9) + abs(y - 1)

    assert speech.tune(error, {"x": range(7), "y": range(7)}) == {"x": 6, "y": 1}
    assert len(tried) == len(set(tried))
