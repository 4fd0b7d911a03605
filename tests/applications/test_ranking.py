import math

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm import InputError, TextModel, confidence, rank
from jaxlm.applications.ranking import Question, encode_questions
from tests import needs_subwords
from tests.models import TEXT, TOKENIZER, Table, build


@pytest.fixture(scope="module")
def model():
    return TextModel(build("kneser-ney"), TOKENIZER)


def chain(model, prompt, answer):
    """The probability of an answer, one next token at a time."""
    result = 1.0
    for word in answer.split():
        result *= dict(model.next(prompt, 100))[word]
        prompt += f" {word}"
    return result


@pytest.mark.parametrize("eos", [False, True])
@pytest.mark.parametrize("length_normalize", [False, True])
def test_a_batch_follows_the_chain_rule(model, eos, length_normalize):
    prompts, answers = ["", "<s> the", "the cat ran down "], ["dog", "cat sat down", "the hill"]
    rankings = rank(model, prompts, [answers] * 3, eos=eos, length_normalize=length_normalize)
    for prompt, ranking in zip(prompts, rankings, strict=True):
        chances = np.array([chain(model, prompt, answer + " </s>" * eos) for answer in answers])
        lengths = np.array([1, 3, 2]) + eos
        weights = chances ** (1 / lengths if length_normalize else 1)
        assert [each.index for each in ranking] == np.argsort(-weights).tolist()
        for each in ranking:
            assert (each.answer, each.tokens) == (answers[each.index], lengths[each.index])
            assert each.log_prob == pytest.approx(math.log(chances[each.index]), abs=1e-5)
            assert each.probability == pytest.approx(weights[each.index] / weights.sum(), abs=1e-5)


def test_paraphrases_add_up_but_count_once(model):
    cat, dog = chain(model, "the", "cat"), chain(model, "the", "dog sat")
    wordings = ["cat sat", "dog sat", "cat", " dog  sat"]
    assert confidence(model, "the", wordings) == pytest.approx(cat + dog, rel=1e-5)
    ended = sum(chain(model, "the", f"{text} </s>") for text in wordings[:3])
    assert confidence(model, "the", wordings, eos=True) == pytest.approx(ended, rel=1e-5)


def test_the_share_of_samples_estimates_the_probability():
    tokenizer = jaxlm.Tokenizer("word", ["a", "b"])
    rows = [[0, 0, 0.5, 0.5], [1, 0, 0, 0], [0.2, 0, 0.2, 0.6], [0.5, 0, 0.5, 0]]
    model = TextModel(Table(jnp.array(rows)), tokenizer)
    shares = [confidence(model, "a", ["b", ""], eos=True, samples=1000, seed=n) for n in (0, 1)]
    assert shares == pytest.approx([0.6 * 0.5 + 0.2] * 2, abs=0.05)
    assert shares[0] != shares[1]
    impossible = rank(model, "b", ["b", "b a"])
    assert [(each.probability, each.confidence) for each in impossible] == [(0.5, 0), (0.5, 0)]


def test_an_unknown_answer_is_named(model):
    with pytest.warns(UserWarning, match="'fox ran'.*<unk>"):
        assert [each.oov for each in rank(model, "the", ["fox ran", "cat"])] == [0, 1]


@pytest.mark.parametrize("unit", ["char", "byte"])
@pytest.mark.parametrize(
    ("prompt", "answer", "separator", "scored"),
    [("ca", "t ", None, "t "), ("a ", "cat", " ", "cat"), ("a", "cat", " ", " cat")],
)
def test_characters_join_as_typed(unit, prompt, answer, separator, scored):
    tokenizer, _ = jaxlm.tokenize(TEXT, unit=unit)
    ((context, [[ids]]),) = encode_questions(
        tokenizer, [Question(prompt, [[answer]])], separator, False
    )
    assert ["".join(tokenizer.tokens(each)) for each in (context, ids)] == [prompt, scored]


def test_a_subword_may_span_the_seam():
    needs_subwords()
    tokenizer = jaxlm.train_bpe(TEXT * 3, 300)
    questions = [Question("the ", [["cat"], ["dog"]]), Question("the ca", [["t"], ["b"]])]
    spaced, spanned = encode_questions(tokenizer, questions, "", False)
    assert (
        spaced == encode_questions(tokenizer, [Question("the", [["cat"], ["dog"]])], None, False)[0]
    )
    assert spaced.context == spanned.context == tokenizer.encode("the")[:-1].tolist()
    wholes = [spanned.context + ids for (ids,) in spanned.answers]
    assert wholes == [tokenizer.encode(text)[:-1].tolist() for text in ("the cat", "the cab")]


@pytest.mark.parametrize(
    ("prompt", "answers", "cause"),
    [
        ("the", [], "one or more"),
        ("the", "cat", "one or more"),
        ("the", [[]], "one or more"),
        ("the", ["cat", 3], "one or more"),
        ("the", ["cat", " "], "is blank"),
        ("the", ["cat </s>"], "holds <s> or </s>"),
        ("the\ncat", ["sat"], "line break"),
        (["the", "a"], [["cat"]], "2 prompts and 1 lists"),
    ],
)
def test_bad_questions(model, prompt, answers, cause):
    with pytest.raises(InputError, match=cause):
        rank(model, prompt, answers)
