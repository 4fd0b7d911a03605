import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm import OpenVocabulary, TextModel, Tokenizer
from jaxlm.applications import open_vocabulary
from jaxlm.inference import scoring
from tests.models import TOKENIZER, Table, build

# Bigram models, over </s>, <unk>, a and ab; and over </s>, <unk>, a and b.
WORDS = [[0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1], [0.5, 0.1, 0.2, 0.2], [0, 1, 0, 0]]
LETTERS = [[0, 0, 0.6, 0.4], [1, 0, 0, 0], [0.9, 0, 0.05, 0.05], [0.8, 0, 0.1, 0.1]]


def text_model(table, unit, vocabulary, **options):
    return TextModel(Table(jnp.array(table, jnp.float32)), Tokenizer(unit, vocabulary, **options))


WORD_MODEL, SPELLER = text_model(WORDS, "word", ["a", "ab"]), text_model(LETTERS, "char", "ab")


@pytest.mark.parametrize(
    ("share", "line", "probability"),
    [
        (None, "ba", 0.2 * (0.4 * 0.1 * 0.9) * 0.4),
        (None, "a", (0.3 + 0.2 * (0.6 * 0.9)) * 0.5),
        (None, "<unk>", 0.2 * (1 - 0.6 * 0.9 - 0.6 * 0.05 * 0.8) * 0.4),
        (None, "", 0.1),
        (0.5, "ba", 0.5 * (0.4 * 0.1 * 0.9) * (0.5 * 0.4 / 0.7)),
        (0.5, "a", (0.5 * 0.3 / 0.8 + 0.5 * (0.6 * 0.9)) * (0.5 * 0.5 / 0.9)),
    ],
)
def test_probabilities_by_hand(share, line, probability):
    scorer = OpenVocabulary(WORD_MODEL, SPELLER, unknown_share=share)
    assert np.exp(scorer.score([line]).log_prob) == pytest.approx([probability], rel=1e-5)


@pytest.mark.parametrize("share", [None, 0.3])
@pytest.mark.parametrize("context", ["", "b", "ab"])
def test_all_words_and_the_end_sum_to_one(share, context):
    scorer = OpenVocabulary(WORD_MODEL, SPELLER, unknown_share=share)
    words = ["".join(w) for n in range(1, 9) for w in itertools.product("ab", repeat=n)]
    before, *longer = scorer.score([f"{context} {w}" for w in ["", *words]], eos=False).log_prob
    total = np.exp(longer).sum() + np.exp(scorer.score([context]).log_prob[0])
    assert total == pytest.approx(np.exp(before), rel=1e-4)


def test_a_space_ends_a_word_and_unknown_letters_share_their_probability():
    speller = text_model([[0.1, 0.2, 0.3, 0.4]] * 4, "char", "b ")
    scores = OpenVocabulary(WORD_MODEL, speller).score(["b", " \ufeff"], eos=False).log_prob
    expected = [0.2 * 0.3 * (0.1 + 0.4), 0.2 * 0.2 / 1_112_064 * (0.1 + 0.4)]
    assert scores == pytest.approx(np.log(expected))


def test_evaluation_pools_the_lines_and_spells_each_word_once(monkeypatch, tmp_path):
    scorer, spelt, spell = OpenVocabulary(WORD_MODEL, SPELLER), [], open_vocabulary.spell
    lines = scorer.score(["ba a ba", "ba <unk>"])
    monkeypatch.setattr(open_vocabulary, "spell", lambda m, w: spelt.append(w) or spell(m, w))
    (tmp_path / "1").write_bytes(b"\xef\xbb\xbf ba a ba\r\n\r\n")
    (tmp_path / "2").write_text("<s> ba <unk> </s>")
    result = scorer.evaluate(jaxlm.read_text(tmp_path))
    assert (result.tokens, result.oov, result.num_bytes) == (7, 4, 17)
    assert result.log_likelihood == pytest.approx(lines.log_prob.sum())
    known = (0.2 + 0.3 * 0.6 * 0.9) * 0.4 * 0.4
    assert result.log_likelihood_excluding_oov == pytest.approx(math.log(known))
    assert [word for words in spelt for word in words.to_pylist()].count("ba") == 1


def test_the_default_speller_learns_from_the_vocabulary():
    scorer = OpenVocabulary(TextModel(build("kneser-ney"), TOKENIZER))
    likely, unlikely, foreign = scorer.score(["the rat", "the xqz", "the 猫猫"]).log_prob
    assert likely > unlikely > foreign > -math.inf


def test_both_ways_to_the_unknown_word_agree(monkeypatch):
    scorer = OpenVocabulary(WORD_MODEL, SPELLER)
    whole = scorer.score("ba a b\nb").log_prob
    monkeypatch.setattr(scoring, "scoring_width", lambda _: 1)
    assert scorer.score("ba a b\nb").log_prob == pytest.approx(whole)


@pytest.mark.parametrize(
    ("words", "spelling", "share", "cause"),
    [
        (SPELLER, None, None, "model of words"),
        (WORD_MODEL, WORD_MODEL, None, '`unit="char"`'),
        (WORD_MODEL, text_model(LETTERS, "char", "ab", lowercase=True), None, "`lowercase`"),
        (WORD_MODEL.model, None, None, "TextModel"),
        (WORD_MODEL, None, 1, "`unknown_share`"),
        (WORD_MODEL, None, math.nan, "`unknown_share`"),
    ],
)
def test_bad_input(words, spelling, share, cause):
    with pytest.raises(jaxlm.InputError, match=cause):
        OpenVocabulary(words, spelling, unknown_share=share)


def test_a_model_without_room_for_unknown_words_needs_a_share():
    words = text_model([[0.5, 0, 0.5, 0]] * 4, "word", ["a", "ab"])
    with pytest.warns(UserWarning, match="`unknown_share`"):
        assert OpenVocabulary(words, SPELLER).evaluate("b").perplexity == math.inf
    shared = OpenVocabulary(words, SPELLER, unknown_share=0.1).evaluate("b")
    assert shared.log_likelihood == pytest.approx(math.log(0.1 * 0.4 * 0.8 * 0.9 * 0.5))


def test_blank_text_is_refused():
    with pytest.raises(jaxlm.InputError, match="no tokens"):
        OpenVocabulary(WORD_MODEL, SPELLER).evaluate(" \n")
