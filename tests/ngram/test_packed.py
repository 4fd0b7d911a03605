"""Packed models. The contract suite covers what they share with every other model."""

import json
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm import mixtures, ngram
from jaxlm.io import container
from jaxlm.ngram.columns import MISSING
from jaxlm.ngram.packed import renormalized
from jaxlm.ngram.packed_columns import Fields, Offsets
from jaxlm.ngram.quantization import quantize
from jaxlm.ngram.tables import NgramTable, model_of, scrambled, sort_keys, tables_of
from tests.cli.running import run
from tests.models import ALPHABET, HELD_OUT, TEXT, TOKENIZER, altered, build

STORED = Path(__file__).parents[1] / "stored"
RANDOM = np.random.default_rng(0)
WORDS = jaxlm.Alphabet(3000, unknown=1)
ZIPF = (WORDS.size ** RANDOM.random(30_000)).astype(np.int32) - 1
# The model has the n-grams of half of this text.
MIXED = np.append(ZIPF[:2000], ZIPF[:2000][::-1])


def trigrams():
    """A model whose widest contexts need several steps of search, and several pieces.

    Its weights are random, because counting a corpus would compile for seconds.
    """
    tables, rows = [], ZIPF
    keys = np.zeros(WORDS.size, np.int32), np.arange(WORDS.size, dtype=np.int32)
    for n in range(1, 4):
        tables.append(NgramTable(*keys, *-RANDOM.gamma(2, size=(2, len(keys[0]))).astype("f4")))
        pairs = rows[:-1], ZIPF[n:]
        _, first, rows = np.unique(sort_keys(*pairs), return_index=True, return_inverse=True)
        keys = tuple(column[first].astype(np.int32) for column in pairs)
    return model_of(tables, WORDS)


@cache
def tiny():
    return ngram.pack(build("modified-kneser-ney"), 2)


def totals(model):
    return np.exp([jaxlm.next_log_probs(model, HELD_OUT[:n]) for n in range(12)]).sum(axis=1)


def nbytes(model):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(model))


@pytest.mark.parametrize("bits", [1, 8, 21, 31])
def test_fields_keep_their_values(bits):
    values = RANDOM.integers(1 << bits, size=70_001, dtype=np.int32)  # more than a thread's slice
    fields = Fields.of(values, bits)
    assert fields.words.nbytes <= len(values) * bits / 8 + 128
    np.testing.assert_array_equal(fields[: len(values)], values)
    np.testing.assert_array_equal(jax.jit(Fields.to_array)(fields)[: len(values)], values)


@pytest.mark.parametrize(("usual", "contexts"), [(0, 95), (1, 96)])
def test_offsets_keep_their_values(usual, contexts):
    steps = np.where(RANDOM.random(contexts) < 0.7, usual, RANDOM.integers(5, size=contexts))
    offsets, sums = Offsets.of(steps), np.cumsum([0, *steps])
    assert (len(offsets.excess), offsets.last()) == (1 + (steps != usual).sum(), sums[-1])
    np.testing.assert_array_equal(offsets[:], sums)
    found = jax.jit(Offsets.take_step)(offsets, np.arange(MISSING, contexts + 2))
    np.testing.assert_array_equal(found, [[0, *sums, sums[-1]], [0, *steps, 0, 0]])


def test_levels_are_nearly_the_best():
    """Max (1960) gives 0.0095 as the least squared error of 16 levels for a normal variable."""
    weights = RANDOM.normal(-10, size=100_000).astype(np.float32)
    codes, levels = quantize(weights, 16)
    assert np.mean((levels[codes] - weights) ** 2) < 0.0095 * 1.2
    assert abs(np.mean(levels[codes] - weights)) < 1e-3


def test_special_weights_and_outliers_stay_exact():
    special = np.array([-np.inf, 0, -99 * np.log(10), -1e30], np.float32)
    weights = np.append(special, -RANDOM.random(1000, np.float32) / 100)
    codes, levels = quantize(weights, 8)
    np.testing.assert_array_equal(levels[codes[:4]], special)
    assert np.abs(levels[codes[4:]] - weights[4:]).max() < 0.003


@pytest.mark.slow
def test_only_rounding_separates_it_from_the_original():
    model = trigrams()
    packed = ngram.pack(model)
    assert nbytes(packed) < nbytes(model) / 3
    for ours, original in zip(tables_of(packed), tables_of(model), strict=True):
        np.testing.assert_array_equal(ours[:2], original[:2])
        np.testing.assert_allclose(ours[2:], original[2:], atol=0.2)
    scores, plain = packed.log_probs(MIXED), packed.unpack()
    np.testing.assert_array_equal(scores, plain.log_probs(MIXED))
    contexts = MIXED.reshape(-1, 2)[950:1050]
    found = np.asarray(jaxlm.score_next(packed, contexts[:-1]))
    np.testing.assert_allclose(found[np.arange(99), contexts[1:, 0]], scores[1902:2100:2], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("hashes", ["lowest", "highest"])
def test_tokens_far_from_their_buckets_are_found(hashes):
    ids = np.argsort(scrambled(np.arange(WORDS.size))).astype(np.int32)
    tokens = ids[1:258] if hashes == "lowest" else ids[-257:]
    weights = np.zeros((2, WORDS.size), np.float32)
    unigrams = NgramTable(0 * ids, np.sort(ids), *weights)
    bigrams = NgramTable(0 * tokens + 5, tokens, *weights[:, : len(tokens)])
    (index,) = ngram.pack(model_of([unigrams, bigrams], WORDS)).indexes
    expected = np.full(WORDS.size, MISSING)
    expected[tokens] = np.arange(len(tokens))
    found = jax.jit(type(index).find)(index, 0 * ids + 5, np.sort(ids))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_match_lengths_and_fragments():
    packed, plain = tiny(), tiny().unpack()
    np.testing.assert_array_equal(packed.match_lengths(HELD_OUT), plain.match_lengths(HELD_OUT))
    fragments = packed.without_start().log_probs(HELD_OUT)
    np.testing.assert_array_equal(fragments, plain.without_start().log_probs(HELD_OUT))
    assert fragments[0] != packed.log_probs(HELD_OUT)[0]


@pytest.mark.slow
def test_mixing_renormalizes_and_stays_packed():
    assert np.abs(totals(tiny()) - 1).max() > 0.02
    (part,) = mixtures.mix([tiny()], weights=[1]).models
    assert isinstance(part, ngram.PackedModel)
    np.testing.assert_allclose(totals(part), 1, atol=1e-5)
    expected = tiny().log_probs(HELD_OUT)[:12] - np.log(totals(tiny()))
    merged = mixtures.merge(mixtures.Mixture((part,), jnp.ones(1)))
    for same in part, part.unpack(), ngram.pack(part, 16).unpack(), merged:
        np.testing.assert_allclose(same.log_probs(HELD_OUT)[:12], expected, atol=1e-5)


def test_the_ngrams_of_a_mixture_are_packed():
    parts = build("modified-kneser-ney"), build("skipgram"), build("cache")
    whole = jaxlm.TextModel(mixtures.Mixture(parts, np.ones(3)), TOKENIZER, {"valid_perplexity": 1})
    packed = jaxlm.pack(whole, 2)
    ngrams, skipgram, _ = packed.model.models
    jax.tree.map(np.testing.assert_array_equal, ngrams, renormalized(tiny()))
    assert (type(skipgram.ngrams), packed.notes) == (ngram.BackoffModel, {})


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 3])
def test_an_order_without_ngrams_and_a_model_without_an_index(order, tmp_path):
    unigrams, *others = tables_of(build("mle"))[:order]
    empty = [NgramTable(*(column[:0] for column in table)) for table in others]
    model = model_of([unigrams._replace(log_backoffs=0 * unigrams.tokens), *empty], ALPHABET)
    jaxlm.TextModel(ngram.pack(model), TOKENIZER).save(tmp_path / "model")
    loaded = jaxlm.TextModel.load(tmp_path / "model").model
    np.testing.assert_array_equal(loaded.log_probs(HELD_OUT), unigrams.log_probs[HELD_OUT])


def test_what_is_refused(mesh):
    def gradient(model):
        return jax.grad(lambda model: model.log_probs(HELD_OUT).sum(), allow_int=True)(model)

    whole = build("modified-kneser-ney")
    broken = altered(whole, lambda x: np.full(x.shape, np.nan, x.dtype))
    for message, call in {
        "PackedModel cannot be trained": lambda: gradient(tiny()),
        "PackedModel cannot be sharded": lambda: ngram.shard(tiny(), mesh),
        "`bits`": lambda: ngram.pack(whole, 17),
        "NaN": lambda: ngram.pack(broken),
        "`pack` runs on the host": lambda: jax.jit(ngram.pack)(whole),
        "Cache cannot be packed": lambda: jaxlm.pack(jaxlm.TextModel(build("cache"), TOKENIZER)),
    }.items():
        with pytest.raises(jaxlm.InputError, match=message):
            call()


@pytest.mark.slow
def test_what_is_mixed_with_it_has_a_gradient():
    def loss(weights, model):
        return mixtures.Mixture((model, model), weights).log_probs(HELD_OUT)[0]

    gradient = jax.jit(jax.grad(loss))(jnp.array([0.5, 0.5]), tiny())
    assert np.isfinite(gradient).all()


def test_the_stored_file_opens():
    expected = json.loads((STORED / "packed-scores.json").read_text())
    scores = jaxlm.TextModel.load(STORED / "packed-v1.jaxlm").score(list(expected))
    np.testing.assert_allclose(scores.log_prob, list(expected.values()), atol=1e-4)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"layout": 2}, "newer jaxlm"),
        ({"other": 2}, "newer jaxlm"),
        ({"bits": 3}, "damaged"),
        ({"orders": []}, "damaged"),
        ({"orders": [[1, 40, 1], [1, 1, 1]]}, "damaged"),
        ({"orders": [[1, 2, 10**9], [1, 1, 1]]}, "damaged"),
    ],
)
def test_settings_that_do_not_fit_are_refused(setting, message, tmp_path):
    header, arrays = container.read(STORED / "packed-v1.jaxlm")
    container.write(tmp_path / "model", header | {"model": header["model"] | setting}, arrays)
    with pytest.raises(jaxlm.InputError, match=message):
        jaxlm.TextModel.load(tmp_path / "model")


@pytest.mark.slow
def test_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXT)
    valid = "--valid", "text", "--json"
    train = "train", "ngram", "text", "--order", 3, *valid, "--out"
    (plain,), (trained,) = run(*train, "plain").rows, run(*train, "packed", "--bits", 2).rows
    (converted,) = run("convert", "plain", "converted", "--bits", 2, *valid).rows
    assert converted["valid_perplexity_before_packing"] == pytest.approx(plain["valid_perplexity"])
    assert converted["valid_perplexity"] == pytest.approx(trained["valid_perplexity"])
    for record in trained, converted, *run("info", "packed", "--json").rows:
        assert (record["kind"], record["bits"], record["ngrams"]) == ("packed", 2, plain["ngrams"])
    assert run("convert", "packed", "packed.arpa").status == 0
    for name in "packed", "converted", "packed.arpa":
        (result,) = run("eval", name, "text", "--json").rows
        assert result["perplexity"] == pytest.approx(trained["valid_perplexity"], rel=1e-5)
    assert trained["valid_perplexity"] != pytest.approx(plain["valid_perplexity"], rel=1e-3)
    (pruned,) = run("prune", "packed", "--size", 20, "--out", "pruned", "--json").rows
    assert (pruned["kind"], sum(pruned["ngrams"])) == ("ngram", 20)
    for command in train, ("convert", "plain"):
        assert "ARPA file cannot be packed" in run(*command, "x.arpa", "--bits", 8).err
        assert "--bits" in run(*command, "x", "--bits", 1).err
