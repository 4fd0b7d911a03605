import re
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import neural
from tests.cli.running import run
from tests.models import ALPHABET, TOKENIZER, build

NAMES = TOKENIZER.tokens(np.arange(ALPHABET.size))


@pytest.fixture
def net():
    """Token n points n² degrees round a circle, and lengths differ."""
    n = np.arange(ALPHABET.size)
    table = np.zeros((ALPHABET.size, 4), np.float32)
    table[:, 0], table[:, 1] = np.cos(np.radians(n**2)), np.sin(np.radians(n**2))
    table *= n[:, None] + 1
    model = replace(build("mlp"), params=build("mlp").params | {"embedding": jax.device_put(table)})
    jaxlm.TextModel(model, TOKENIZER).save("net")
    return model


def test_a_row_averages_over_the_contexts_of_its_token(folder):
    """`sat` ends the sentence in three of its four places, though always when it begins one."""
    jaxlm.TextModel(build("mle"), TOKENIZER).save("model")
    (found,) = run("plot", "model", "--out", "table.png", "--top", 5, "--json").rows
    assert (folder / "table.png").read_bytes().startswith(b"\x89PNG")
    assert found["tokens"][0] == "</s>"
    assert {"the", "sat", "cat"} < set(found["tokens"])
    table, the, sat = np.array(found["probabilities"]), *map(found["tokens"].index, ("the", "sat"))
    assert table.shape == (5, 5)
    assert table[0, [the, sat]] == pytest.approx([3 / 6, 1 / 6])
    assert table[sat, 0] == pytest.approx(3 / 4, abs=0.08)


def test_any_token_can_be_a_label():
    table = jaxlm.BigramTable(["</s>", "$\\x$", "猫", " ", "a" * 99], np.zeros((5, 5)))
    labels = jaxlm.plot_bigrams(table).axes[0].get_yticklabels()
    assert [x.get_text() for x in labels] == ["<s>", "$\\x$", "\\u732b", "' '", "a" * 19 + "…"]
    assert not any(label.get_parse_math() for label in labels)


def test_neighbours_go_by_angle(net):
    (found,) = run("neighbours", "net", NAMES[5], "--top", 3, "--json").rows
    assert [row["token"] for row in found] == [NAMES[4], NAMES[6], NAMES[3]]
    assert [row["cosine"] for row in found] == pytest.approx(np.cos(np.radians([9, 11, 16])))
    lines = run("neighbours", "net", "</s>", "--top", 99).out.splitlines()
    assert [line.split("\t")[0] for line in lines] == NAMES[1:]
    ids, _ = jax.vmap(lambda token: neural.neighbours(net, token, top=1))(np.array([0, 5]))
    assert ids.tolist() == [[1], [4]]
    for model, token, message in (net, 10, "id is 10"), (build("mle"), 2, "no embeddings"):
        with pytest.raises(jaxlm.InputError, match=message):
            neural.neighbours(model, token)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["neighbours", "net", "fox"], "'fox' is not in the model's vocabulary"),
        (["neighbours", "net", "the cat"], "is 2 tokens"),
        (["neighbours", "net", ""], "is 0 tokens"),
        (["neighbours", "net", "cat", "--top", 0], "--top is 0"),
        (["neighbours", "model", "cat"], "kind ngram, which has no embeddings"),
        (["plot", "model", "--out", "model"], "would overwrite"),
        (["plot", "model", "--out", "x.jpg"], "end the name with .png"),
        (["plot", "absent", "--out", "nowhere/x.png"], "Cannot write"),
        (["plot", "model", "--out", "x.png", "--top", 1000], "from 2 to 256"),
    ],
)
def test_refusals(net, arguments, message):
    done = run(*arguments)
    assert (done.status, done.out) == (1, "")
    assert re.fullmatch(f"error: .*{message}.*\n", done.err)
