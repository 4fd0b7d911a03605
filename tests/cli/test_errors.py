import gzip
import re

import jax
import pytest

from jaxlm.runtime import devices
from tests import needs_subwords
from tests.cli.running import run

NGRAM, MLP = "train ngram text --out model", "train mlp text --out model"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train ngram absent --out model", "Cannot read absent: No such file"),
        ("train ngram . --out text", "would overwrite ./text"),
        ("train ngram text empty --out model", "empty: it is empty"),
        ("train ngram packed --out model", "gzip data is damaged"),
        ("train mlp latin --out model", "latin, line 2: .*--encoding"),
        ("train ngram - --valid - --out model", "only once"),
        ("train ngram absent --out nowhere/model", "Cannot write nowhere/model"),
        ("train mlp absent --out .", "folder"),
        ("train ngram text --out text", "would overwrite text"),
        ("train ngram --out latin text", "latin exists and is not a model"),
        ("train ngram text --out model.gz", "Use .jaxlm, or .arpa"),
        ("train ngram absent --smoothing mle --out model.arpa", "cannot hold an mle"),
        ("train ngram absent --bpe 50 --out model.arpa", "cannot hold the tokenizer"),
        ("train mlp absent --out model.arpa", "only n-gram models"),
        ("train ngram model --out new", "is a model, not a corpus"),
        (f"{NGRAM} --prune 1,0", "do not decrease"),
        (f"{NGRAM} --prune 0,0,1 --order 2", "up to 2 counts"),
        (f"{NGRAM} --prune x", "such as 0,0,1"),
        (f"{NGRAM} --unit byte --lowercase", "never decoded"),
        (f"{NGRAM} --normalize NFX", "choose one of NFC"),
        (f"{NGRAM} --format xml", "choose one of text"),
        (f"{NGRAM} --tokenizer text", "text is not a tokenizer"),
        (f"{NGRAM} --tokenizer absent.json", "no file absent.json"),
        (f"{NGRAM} --tokenizer text --unit char", "--unit does not go with --tokenizer"),
        (f"{NGRAM} --tokenizer model --min-count 2", "--min-count does not go"),
        (f"{NGRAM} --bpe 5", "characters alone take"),
        (f"{NGRAM} --bpe 50 --unit char", "--unit does not go with --bpe"),
        (f"{NGRAM} --boundary 3", "are for ids"),
        (f"{NGRAM} --unit id --vocab-size 9", "line 1: .* ids below 9"),
        ("convert model model", "would overwrite"),
        ("convert model text", "text exists and is not a model"),
        ("prune model --out new", "either --threshold"),
        ("prune model --out new --threshold -1", "at least 0"),
        ("prune model --out new --size 2", "includes the unigrams"),
        ("eval model text --unit char", "holds its own tokenizer"),
        ("score model text --min-perplexity 9 --max-perplexity 1", "nothing pass"),
        ("count absent --out -", "Counts cannot go to standard output"),
        ("train mlp absent --out -", "Only ARPA can go to standard output"),
        ("train ngram absent --out=", "Name a file"),
        ("info .", "is a folder"),
        (f"{NGRAM} --order 0", "from 1 to 32"),
        (f"{NGRAM} --order 1000000", "from 1 to 32"),
        (f"{NGRAM} --smoothing good-turing", "choose one of mle"),
        (f"{NGRAM} --parameter 1", "takes no --parameter"),
        (f"{NGRAM} --smoothing absolute --parameter 2", "at most 1"),
        (f"{NGRAM} --smoothing absolute --parameter x", "give one number"),
        (f"{NGRAM} --unit line", "choose one of word"),
        (f"{NGRAM} --encoding klingon", "not a text encoding"),
        (f"{NGRAM} --valid empty", "it is empty"),
        (f"{NGRAM} --vocab text", "line 1: .* not one word"),
        (f"{NGRAM} --device abacus", "choose auto"),
        (f"{NGRAM} --device cpu:99", "the last is cpu:"),
        (f"{MLP} --plot nowhere/plot.png", "Cannot write"),
        (f"{MLP} --plot model", "would overwrite"),
        (f"{MLP} --epochs 0", "epochs is 0"),
        (f"{MLP} --batch-size -1", "--batch-size is -1"),
        (f"{MLP} --learning-rate nan", "--learning-rate is nan"),
        (f"{MLP} --learning-rate 1e30", "finite at step 2"),
        (f"{MLP} --context 0", "context is 0"),
        (f"{MLP} --dropout 1", "below 1"),
        (f"{MLP} --dtype int8", "float32, bfloat16"),
        (f"{MLP} --seed -1", "seed is -1"),
        (f"{MLP} --hidden 2000000000", "Out of memory"),
        (f"{MLP} --embedding 2000000000 --hidden 2000000000", "Out of memory"),
        ("eval absent text", "Cannot read absent"),
        ("eval text text", "not a jaxlm model"),
        ("eval model empty", "it is empty"),
        ("score model empty", "it is empty"),
        ("info empty", "is empty"),
        ("info short", "damaged"),
        ("sample model --count 0", "--count is 0"),
        ("sample model --count 2000000000", "Out of memory"),
        ("sample model --temperature -1", "at least 0"),
        ("sample model --top-p 0", "above 0 and at most 1"),
        ("sample model --top-k 0", "--top-k is 0"),
        ("next model the --top 0", "is 0"),
        ("split text --valid 0.6 --test 0.6", "sum of --valid and --test"),
        ("split text --out text", "Cannot write"),
    ],
)
def test_one_clear_line_and_nothing_lost(folder, command, message):
    if "--bpe" in command or "--tokenizer" in command:
        needs_subwords()
    (folder / "empty").touch()
    (folder / "packed").write_bytes(gzip.compress(b"the cat sat", mtime=0)[:-1])
    (folder / "latin").write_bytes(b"the\ncaf\xe9\n")
    (folder / "short").write_bytes((folder / "model").read_bytes()[:-1])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    done = run(*command.split())
    assert (done.status, done.out) == (1, "")
    assert re.match(f"error: .*{message}", done.err.splitlines()[-1])
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    "error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: allocating")]
)
def test_running_out_of_memory_midway(monkeypatch, error):
    def exhaust(*arguments, **options):
        raise error

    monkeypatch.setattr("jaxlm.ngram.count", exhaust)
    done = run(*NGRAM.split())
    assert (done.status, done.err[:21]) == (1, "error: Out of memory.")


def test_a_gpu_that_jax_cannot_use(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("JAX has an accelerator here")
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: True)
    warned, refused = (run("eval", "model", "text", "--device", name) for name in ("auto", "gpu"))
    assert (warned.status, refused.status) == (0, 1)
    assert 'pip install "jax[cuda13]>=0.11.1"' in warned.err
    assert 'pip install "jax[cuda13]>=0.11.1"' in refused.err
    assert run("eval", "model", "text", "--device", "cpu").err == ""
