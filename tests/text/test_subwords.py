"""Against the two libraries themselves, on tokenizers made here."""

import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm import ngram
from tests.models import TEXT

sentencepiece = pytest.importorskip("sentencepiece", reason="needs the subwords extra")
tokenizers = pytest.importorskip("tokenizers", reason="needs the subwords extra")

LINES = [*TEXT.splitlines(), "a héron sat"]


def word_pieces(extra=("[SEP]",), gap=0):
    names = ["the", "[UNK]", "cat", "s", "##at", "a", "d", "##o", "##g", "[", "]", "SEP", *extra]
    ids = {name: n + gap * (n > 0) for n, name in enumerate(names)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "truncation": {
            "max_length": 2,
            "stride": 0,
            "strategy": "LongestFirst",
            "direction": "Right",
        },
        "added_tokens": [{"id": ids[t], "content": t, "special": True, **flags} for t in extra],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }


def load(folder, settings, **options):
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return jaxlm.load_tokenizer(folder, **options)


def own_ids(file, lines):
    theirs = tokenizers.Tokenizer.from_str(json.dumps(json.loads(file) | {"truncation": None}))
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    return [theirs.encode(line, add_special_tokens=False).ids for line in lines]


def joined(rows, boundary):
    return [n for row in rows for n in (*row, boundary)]


def trained(tokenizer):
    counts = ngram.count(tokenizer.encode(TEXT), tokenizer.alphabet, 3)
    return jaxlm.TextModel(ngram.estimate(counts), tokenizer)


def test_a_tokenizer_json_keeps_its_numbering(tmp_path):
    tokenizer = load(tmp_path, word_pieces())
    assert tokenizer.alphabet == jaxlm.Alphabet(13, boundary=12, unknown=1)
    expected = joined(own_ids(json.dumps(word_pieces()), LINES), 12)
    assert tokenizer.encode(" \n".join(LINES) + "\n\n").tolist() == expected
    assert tokenizer.decode(tokenizer.encode("the dog sat")) == ["the dog sat"]
    assert tokenizer.tokens(tokenizer.encode("a [SEP] a")) == ["a", "[", "SEP", "]", "a", "[SEP]"]
    assert trained(tokenizer).sample(prompt="a do", top_k=1, max_length=1) == ["a dog"]


def test_the_choice_of_boundary(tmp_path):
    assert load(tmp_path, word_pieces((), gap=2)).alphabet == jaxlm.Alphabet(15, 14, 3)
    assert load(tmp_path, word_pieces(("[SEP]", "[END]")), boundary=5).alphabet.boundary == 5
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "[END]"}}')
    assert jaxlm.load_tokenizer(tmp_path / "tokenizer.json").alphabet.boundary == 13
    with pytest.raises(jaxlm.InputError, match="line 2: the token 'a' is the boundary"):
        jaxlm.load_tokenizer(tmp_path, boundary=5).encode("the\nthe a cat")


def test_a_sentencepiece_model_keeps_its_numbering(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES[:-1]),
        model_writer=(file := io.BytesIO()),
        vocab_size=22,
        minloglevel=2,
    )
    (tmp_path / "m").write_bytes(file.getvalue())
    theirs = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    tokenizer = jaxlm.load_tokenizer(tmp_path / "m", lowercase=True)
    assert tokenizer.alphabet == jaxlm.Alphabet(22, theirs.eos_id(), theirs.unk_id())
    assert tokenizer.encode([line.upper() for line in LINES]).tolist() == joined(
        theirs.encode(LINES), 2
    )


def test_learning_subwords():
    tokenizer = jaxlm.train_bpe(TEXT.upper().replace("\n", " ") * 99, 40, lowercase=True)
    assert tokenizer.alphabet == jaxlm.Alphabet(40, boundary=0, unknown=1)
    assert tokenizer.tokens(tokenizer.encode("The é")) == ["▁the", "▁", "<unk>", "</s>"]
    large = jaxlm.train_bpe(TEXT, 1000)
    assert large.decode(large.encode(LINES)) == LINES


@pytest.mark.parametrize("kind", ["json", "bpe"])
def test_in_the_model_file_and_beside_arpa(tmp_path, kind, monkeypatch):
    tokenizer = jaxlm.train_bpe(TEXT, 1000, lowercase=True)
    if kind == "json":
        tokenizer = load(tmp_path, word_pieces(("[SEP]", "a b", "<s>", "</s>", "\\x20"), gap=2))
        (tmp_path / "tokenizer.json").unlink()
    model, lines = trained(tokenizer), [*LINES, "The a b <s> \\x20"]
    model.save(tmp_path / "m")
    model.save(tmp_path / "m.arpa")
    for loaded in (
        jaxlm.TextModel.load(tmp_path / "m"),
        jaxlm.TextModel.load(tmp_path / "m.arpa", tokenizer=tokenizer),
    ):
        np.testing.assert_allclose(loaded.score(lines).log_prob, model.score(lines).log_prob, 1e-6)

    for name in "tokenizers", "sentencepiece":
        monkeypatch.setitem(sys.modules, name, None)
    loaded = jaxlm.TextModel.load(tmp_path / "m")
    assert loaded.evaluate(tokenizer.encode(TEXT)).perplexity == model.evaluate(TEXT).perplexity
    with pytest.raises(jaxlm.InputError, match="run: pip install"):
        loaded.score("the")


def test_an_arpa_file_of_pieces_scores_as_it_does_by_word(tmp_path):
    """As `lmplz` makes one from tokenized text: it lacks the pieces that the text lacks."""
    tokenizer = jaxlm.train_bpe(TEXT, 40)

    def pieces(lines):
        return [" ".join(tokenizer.tokens(tokenizer.encode_prompt(line))) for line in lines]

    words, stream = jaxlm.tokenize(pieces(LINES[:2]))
    by_word = jaxlm.TextModel(ngram.estimate(ngram.count(stream, words.alphabet, 3)), words)
    by_word.save(tmp_path / "m.arpa")
    with pytest.warns(UserWarning, match="Each scores as <unk>"):
        found = jaxlm.TextModel.load(tmp_path / "m.arpa", tokenizer=tokenizer).score(LINES)
    np.testing.assert_allclose(found.log_prob, by_word.score(pieces(LINES)).log_prob, 1e-6)


def test_a_name_that_the_hub_lacks(monkeypatch):
    def fail(*arguments):
        raise OSError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(jaxlm.InputError, match="no tokenizer in some/name"):
        jaxlm.load_tokenizer("some/name")


@pytest.mark.skipif("JAXLM_HUB" not in os.environ, reason="set JAXLM_HUB=1 to download tokenizers")
@pytest.mark.parametrize(
    ("name", "alphabet"),
    [
        ("openai-community/gpt2", jaxlm.Alphabet(50257, 50256)),
        ("google-t5/t5-small", jaxlm.Alphabet(32100, 1, 2)),
        ("google-bert/bert-base-uncased", jaxlm.Alphabet(30522, 102, 100)),
    ],
)
def test_by_name(name, alphabet):
    from huggingface_hub import hf_hub_download

    tokenizer = jaxlm.load_tokenizer(name)
    assert tokenizer.alphabet == alphabet
    file = Path(hf_hub_download(name, "tokenizer.json")).read_bytes()
    assert tokenizer.encode(LINES).tolist() == joined(own_ids(file, LINES), alphabet.boundary)


def test_a_sample_keeps_what_the_tokenizer_would_lose_of_its_prompt(tmp_path):
    model = trained(load(tmp_path, word_pieces()))
    assert model.sample(prompt="héron a do", top_k=1, max_length=1) == ["héron a dog"]


def test_an_empty_tokenizer_file(tmp_path):
    (tmp_path / "m").touch()
    with pytest.raises(jaxlm.InputError, match="is empty"):
        jaxlm.load_tokenizer(tmp_path / "m")
