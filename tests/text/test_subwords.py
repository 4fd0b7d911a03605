"""Against the two libraries themselves, on tokenizers made here."""

import io
import json
import math
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm import ngram
from tests.models import TEXT
from tests.storage import arpa_reference

sentencepiece = pytest.importorskip("sentencepiece", reason="needs the subwords extra")
tokenizers = pytest.importorskip("tokenizers", reason="needs the subwords extra")

LINES = [*TEXT.splitlines(), "a héron sat"]
CASES = Path(__file__).parent.parent / "cases"
PIECES = CASES / "pieces"
FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def word_pieces(extra=("[SEP]",), gap=0):
    names = ["the", "[UNK]", "cat", "s", "##at", "a", "d", "##o", "##g", "[", "]", "SEP", *extra]
    ids = {name: n + gap * (n > 0) for n, name in enumerate(names)}
    return {
        "version": "1.0",
        "truncation": {
            "max_length": 2,
            "stride": 0,
            "strategy": "LongestFirst",
            "direction": "Right",
        },
        "added_tokens": [{"id": ids[t], "content": t, "special": True, **FLAGS} for t in extra],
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
        expected = model.evaluate(lines).log_likelihood
        assert loaded.evaluate(lines).log_likelihood == pytest.approx(expected, 1e-6)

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


def unigram(pieces, special, unknown):
    """A SentencePiece model as a `tokenizer.json`, in the layout of T5's."""
    names = [name for name, _ in pieces]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": names.index(name), "content": name, "special": True, **FLAGS} for name in special
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": pieces},
    }


def test_special_tokens_are_text(tmp_path):
    special = ["<pad>", "</s>", "<unk>"]
    pieces = [[name, 0.0] for name in special] + [[c, -3.0] for c in "▁<>/acdehiklnopstuw"]
    tokenizer = load(tmp_path, unigram(pieces, special, 2))
    assert tokenizer.alphabet == jaxlm.Alphabet(22, boundary=1, unknown=2)
    for line in (CASES / "reported/quoted_end.txt").read_text().strip(), "a<pad> <unk></s>":
        assert tokenizer.tokens(tokenizer.encode([line])) == [*f" {line}".replace(" ", "▁"), "</s>"]
        assert tokenizer.decode(tokenizer.encode([line])) == [line]
    assert tokenizer.decode([0, 7]) == ["<pad>a"]

    # A pre-tokenizer that leaves the name whole would find it among the word pieces.
    settings = word_pieces(("[SEP]", "[CLS]")) | {"pre_tokenizer": {"type": "WhitespaceSplit"}}
    assert load(tmp_path, settings).encode("[CLS] a [SEP]").tolist() == [1, 5, 1, 12]


def pieces_tokenizer(kind, folder):
    """The SentencePiece model that `pieces.arpa` was made with, in either form."""
    if kind == "sentencepiece":
        return jaxlm.load_tokenizer(PIECES / "pieces.model")
    own = sentencepiece.SentencePieceProcessor(model_file=str(PIECES / "pieces.model"))
    pieces = [[own.id_to_piece(n), own.get_score(n)] for n in range(own.get_piece_size())]
    return load(folder, unigram(pieces, ["<unk>", "<s>", "</s>"], own.unk_id()))


@pytest.mark.filterwarnings("ignore:.*Each scores as <unk>")
@pytest.mark.parametrize("kind", ["sentencepiece", "json"])
def test_unknown_pieces_score_as_in_kenlm(tmp_path, kind):
    """SentencePiece gave `lmplz` the unknown pieces é, 日本 and 😀."""
    rows = json.loads((PIECES / "expected.json").read_text("utf-8"))["sentences"]
    tokenizer = pieces_tokenizer(kind, tmp_path)
    model = jaxlm.TextModel.load(PIECES / "pieces.arpa", tokenizer=tokenizer)
    assert model.model.alphabet.size == tokenizer.alphabet.size + 3
    model.save(tmp_path / "m.jaxlm")
    model.save(tmp_path / "m.arpa")
    for loaded in (
        model,
        jaxlm.TextModel.load(tmp_path / "m.jaxlm"),
        jaxlm.TextModel.load(tmp_path / "m.arpa", tokenizer=tokenizer),
    ):
        scores = loaded.score([row["text"] for row in rows])
        assert scores.log_prob / math.log(10) == pytest.approx([r["log10"] for r in rows], abs=1e-5)
        assert scores.oov.tolist() == [row["oov"] for row in rows]
        lines = ["日本 the héron 😀", "the hen"]
        assert loaded.tokenizer.decode(loaded.tokenizer.encode(lines)) == lines
    assert model.sample(prompt="a fox in 日本", top_k=1, max_length=2) == ["a fox in 日本 😀"]


def test_only_what_the_tokenizer_could_report_is_an_unknown_piece(tmp_path):
    text, own = (PIECES / "pieces.arpa").read_text("utf-8"), pieces_tokenizer("json", tmp_path)
    (tmp_path / "m.arpa").write_text(text.replace("日本", "▁日本"), "utf-8")
    with pytest.raises(jaxlm.InputError, match="'▁日本' is not a token of the tokenizer"):
        jaxlm.TextModel.load(tmp_path / "m.arpa", tokenizer=own)
    grams = {("</s>",): (-1, 0), ("a",): (-1, 0), ("é",): (-1, 0)}
    (tmp_path / "m.arpa").write_text(arpa_reference.write(grams, 1), "utf-8")
    for other in jaxlm.train_bpe(TEXT, 1000), load(tmp_path, word_pieces()):
        with pytest.raises(jaxlm.InputError, match="'é' is not a token of the tokenizer"):
            jaxlm.TextModel.load(tmp_path / "m.arpa", tokenizer=other)


def test_an_arpa_file_needs_its_own_tokenizer(tmp_path):
    own = load(tmp_path, word_pieces(), lowercase=True)
    trained(own).save(path := tmp_path / "m.arpa")
    assert str(tmp_path) not in path.read_text()
    for options, message in [
        ({}, "needs a tokenizer"),
        ({"unit": "word"}, "needs a tokenizer"),
        ({"tokenizer": load(tmp_path, word_pieces(("[SEP]", "x")))}, "with another tokenizer\\."),
        ({"tokenizer": load(tmp_path, word_pieces(), boundary=5)}, "add `boundary=12`"),
        ({"tokenizer": load(tmp_path, word_pieces(), normalize="NFC")}, "normalize=None, not NFC"),
    ]:
        with pytest.raises(jaxlm.InputError, match=message):
            jaxlm.TextModel.load(path, **options)
    loaded = jaxlm.TextModel.load(path, tokenizer=load(tmp_path, word_pieces()))
    assert loaded.tokenizer.encode("THE Cat").tolist() == [0, 2, 12]
    other = load(tmp_path, word_pieces() | {"pre_tokenizer": {"type": "WhitespaceSplit"}})
    with pytest.warns(UserWarning, match="another tokenizer file that has the same vocabulary"):
        jaxlm.TextModel.load(path, tokenizer=other)


@pytest.mark.parametrize("kind", ["sentencepiece", "json"])
def test_a_saved_tokenizer_keeps_its_settings(tmp_path, kind):
    plain = pieces_tokenizer(kind, tmp_path)
    jaxlm.save_tokenizer(plain, path := tmp_path / "saved")
    assert path.read_bytes() == plain.engine_file
    source = PIECES / "pieces.model" if kind == "sentencepiece" else tmp_path
    tokenizer = jaxlm.load_tokenizer(source, boundary=1, lowercase=True, normalize="NFKC")
    with pytest.warns(UserWarning, match="Other programs ignore"):
        jaxlm.save_tokenizer(tokenizer, path)
    file = path.read_bytes()
    for loaded in jaxlm.load_tokenizer(path), jaxlm.load_tokenizer(path, lowercase=True):
        assert (loaded.alphabet.boundary, loaded.engine_file) == (1, plain.engine_file)
        assert (
            loaded.encode_prompt("THE \uff26ox").tolist() == plain.encode_prompt("the fox").tolist()
        )
    with pytest.raises(jaxlm.InputError, match="saved with normalize=NFKC, not NFC"):
        jaxlm.load_tokenizer(path, normalize="NFC")

    if kind == "json":
        (theirs,) = own_ids(file, ["the fox"])
    else:
        theirs = sentencepiece.SentencePieceProcessor(model_proto=file).encode("the fox")
    assert theirs == plain.encode_prompt("the fox").tolist()


def test_the_trainers_paths_are_not_kept(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    sentencepiece.SentencePieceTrainer.train(
        input=tmp_path / "text", model_prefix=tmp_path / "m", vocab_size=22, minloglevel=2
    )
    assert os.fsencode(tmp_path) in (tmp_path / "m.model").read_bytes()
    assert os.fsencode(tmp_path) not in jaxlm.load_tokenizer(tmp_path / "m.model").engine_file


def write_files(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2))
    return folder


def test_the_vocabulary_of_a_fine_tuned_speech_model(tmp_path):
    vocabulary = {"a": 0, "é": 1, "ch": 2, "c": 3, "_": 4, "[UNK]": 5, "[PAD]": 6}
    config = {"unk_token": {"content": "[UNK]"}, "word_delimiter_token": "_", "target_lang": "fra"}
    added = {"<s>": 7, "</s>": 8}
    write_files(tmp_path, vocab={"fra": vocabulary}, tokenizer_config=config, added_tokens=added)
    tokenizer = jaxlm.load_tokenizer(tmp_path)
    assert tokenizer.alphabet == jaxlm.Alphabet(9, boundary=8, unknown=5)
    assert tokenizer.encode("caché a??<s>").tolist() == [3, 0, 2, 1, 4, 0, 5, 5, 5, 5, 5, 8]
    assert tokenizer.decode([3, 0, 2, 1, 4, 0]) == ["caché a"]


def test_a_speech_vocabulary_without_special_tokens(tmp_path):
    write_files(tmp_path, vocab={"A": 0, "|": 1}, tokenizer_config={"do_lower_case": True})
    tokenizer = jaxlm.load_tokenizer(tmp_path)
    assert tokenizer.alphabet == jaxlm.Alphabet(4, boundary=3, unknown=2)
    assert tokenizer.encode("aA b").tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "The folder has none of tokenizer.json"),
        ({"vocab": {"a": 0, "the": 1, "model": 2}}, "only if it is one of characters"),
        ({"vocab": {"a": "b"}}, "nor maps tokens to ids"),
        ({"vocab": {"a": 0}, "tokenizer_config": {"tokenizer_class": "Marian"}}, "of a Marian"),
        ({"vocab": {"a": 0}, "merges": []}, "a merges.txt, but no tokenizer.json"),
    ],
)
def test_folders_without_a_tokenizer(tmp_path, files, message):
    if "merges" in files:
        (tmp_path / "merges.txt").touch()
    with pytest.raises(jaxlm.InputError, match=message) as refusal:
        jaxlm.load_tokenizer(write_files(tmp_path, **files))
    assert "network" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["sentencepiece", "json", "bpe", "ctc"])
def test_pickling_a_tokenizer_that_is_in_use(tmp_path, kind):
    if kind == "bpe":
        tokenizer = jaxlm.train_bpe(TEXT, 40, lowercase=True)
    elif kind == "ctc":
        tokenizer = jaxlm.load_tokenizer(CASES / "reported/ctc")
    else:
        tokenizer = pieces_tokenizer(kind, tmp_path).with_unknown_pieces(["é"])
    ids = tokenizer.encode(lines := [*LINES, "AB The BA"])
    copy = pickle.loads(pickle.dumps(tokenizer))
    assert (copy.alphabet, copy.encode(lines).tolist()) == (tokenizer.alphabet, ids.tolist())
    assert copy.decode(ids) == tokenizer.decode(ids)


def test_a_missing_protobuf_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(jaxlm.InputError, match=r"pip install sentencepiece protobuf$"):
        jaxlm.train_bpe("a b c", 8)
