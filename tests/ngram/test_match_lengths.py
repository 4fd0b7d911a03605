"""Match lengths agree with a search of the ARPA file, and with KenLM."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import PAD, mixtures, ngram
from tests.cli.running import run
from tests.storage import arpa_reference

pytestmark = pytest.mark.slow

NAMES = (Path(jaxlm.__file__).parent / "data/names.txt").read_text().split()
LINES = [" ".join(name) for name in NAMES[1::200]] + ["", "m a ? r i a"]
ORDER = 4


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    tokenizer, stream = jaxlm.tokenize([" ".join(name) for name in NAMES[::4]])
    model = ngram.estimate(ngram.count(stream, tokenizer.alphabet, ORDER))
    path = tmp_path_factory.mktemp("pruned") / "names.arpa"
    jaxlm.TextModel(ngram.prune_by_entropy(model, 1e-4), tokenizer).save(path)
    return path


def searched(path, lines, bos=True, eos=True):
    grams, _ = arpa_reference.parse(path.read_text())
    lengths = []
    for line in lines:
        known = (word if (word,) in grams else "<unk>" for word in line.split())
        words = ("<s>" if bos else None, *known, *["</s>"] * eos)
        ends = range(2, len(words) + 1)
        lengths.append([max(n - a for a in range(n) if words[a:n] in grams) for n in ends])
    return lengths


def lengths_in(rows):
    return [[entry["match_length"] for entry in row["per_token"]] for row in rows]


def rows_of(lm, *paths, **options):
    batches = jaxlm.score_files(lm, *paths, match_lengths=True, **options)
    return [row for batch in batches for row in batch.to_dicts(per_token=True)]


@pytest.mark.parametrize("ends", [True, False])
@pytest.mark.parametrize("oracle", ["search", "kenlm"])
def test_the_command_gives_the_length_of_the_longest_ngram(pruned, oracle, ends):
    expected = searched(pruned, LINES, ends, ends)
    if oracle == "kenlm":
        kenlm = pytest.importorskip("kenlm", reason="KenLM's Python module is not installed")
        theirs = kenlm.Model(str(pruned))
        expected = [[n for _, n, _ in theirs.full_scores(line, ends, ends)] for line in LINES]
    assert {n for line in expected for n in line} == {1, 2, 3, 4}
    command = "score", pruned, "--per-token", *["--no-bos", "--no-eos"] * (not ends)
    assert lengths_in(run(*command, "--json", stdin="\n".join(LINES)).rows) == expected
    table = [row.split("\t")[4:] for row in run(*command, stdin="\n".join(LINES)).out.splitlines()]
    assert [[int(cell.split(" ")[1]) for cell in row] for row in table] == expected
    assert all(re.fullmatch(r"\S+=-\d+\.\d{6} \d", cell) for row in table for cell in row)


def test_the_method_is_pure_and_gives_padding_zero(pruned):
    lm = jaxlm.TextModel.load(pruned)
    ids = next(jaxlm.batches(lm.tokenizer.encode(LINES[:4]), lm.model.alphabet, 4, length=16)).ids
    expected = [row + [0] * (16 - len(row)) for row in searched(pruned, LINES[:4])]
    assert jax.jit(jax.vmap(lm.model.match_lengths))(ids).tolist() == expected
    unigram = ngram.estimate(ngram.count([1, 0], jaxlm.Alphabet(2), 1), ngram.AddK())
    assert unigram.match_lengths(np.array([1, PAD, 0])).tolist() == [1, 0, 1]


def test_blocks_files_filters_and_meshes_change_nothing(pruned, tmp_path, tune, mesh):
    lm, expected = jaxlm.TextModel.load(pruned), searched(pruned, LINES)
    tune(working_set=1)
    paths = tmp_path / "a.txt", tmp_path / "b.txt"
    for path, lines in zip(paths, (LINES[:5], LINES[5:]), strict=True):
        path.write_text("\n".join(lines))
    passed = np.flatnonzero(lm.score(LINES).perplexity <= 10)
    assert 0 < len(passed) < len(LINES)
    assert lengths_in(rows_of(lm, paths, max_perplexity=10)) == [expected[n] for n in passed]
    assert lengths_in(rows_of(jaxlm.OpenVocabulary(lm), paths)) == expected
    assert lengths_in(rows_of(lm, paths, mesh=mesh)) == expected
    sharded = jaxlm.TextModel(ngram.shard(lm.model, mesh), lm.tokenizer)
    assert lengths_in(rows_of(sharded, paths)) == expected


def test_a_file_of_ids(pruned, tmp_path):
    words = jaxlm.TextModel.load(pruned)
    lm = jaxlm.TextModel(words.model, jaxlm.id_tokenizer(words.model.alphabet))
    np.save(tmp_path / "ids.npy", words.tokenizer.encode(LINES[:9]))
    assert lengths_in(rows_of(lm, tmp_path / "ids.npy")) == searched(pruned, LINES[:9])


def test_other_models_have_no_match_length(pruned, tmp_path):
    lm = jaxlm.TextModel.load(pruned)
    jaxlm.TextModel(mixtures.cache(lm.model.alphabet, 4), lm.tokenizer).save(tmp_path / "cache")
    (row,) = run("score", tmp_path / "cache", "--per-token", "--json", stdin="a").rows
    assert [[*entry] for entry in row["per_token"]] == [["token", "log_prob"]] * 2
    assert " " not in run("score", tmp_path / "cache", "--per-token", stdin="a").out
