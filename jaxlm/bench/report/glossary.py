"""Definitions of the baselines and columns that a report shows."""

from jaxlm.bench.report.series import Row

_LOOPS = {
    "eager loop": "A Python loop handles one token at a time without `jit`, so JAX dispatches "
    "every operation separately.",
    "jitted loop": "A Python loop calls a function compiled with `jit` once for each token or "
    "phrase. The inputs are already on the device, and every call pays for its own dispatch.",
    "NumPy loop": "A Python loop handles one token at a time with dictionaries and NumPy, on the "
    "CPU and without JAX.",
    "compiled loop": "The whole loop is inside one compiled program (`lax.map` or `lax.scan`). It "
    "is dispatched once, but still handles one token or phrase at a time.",
    "a sentence a call": "A Python loop calls a compiled function once for each sentence.",
    "vmap over sentences": "Each compiled call handles a batch of sentences under `vmap`. They are "
    "grouped by length and padded to a power of two, and padding does not count towards the rate.",
    "flat stream": "The text is one array of ids without padding, which is handled in large "
    "blocks. This is how jaxlm works. For scoring, the time includes the transfers.",
    "one batch": "One compiled call handles all the phrases at once.",
}
# These describe the suite's rows. A study of one's own may mean something else by such a name.
_SUITE = {"peers", "arpa", "sharing", "calls", "compact", "decoding", "suffixes"}
_SUITE |= {"counting", "limits", "sweeps", "classify"}
_PEERS = {
    "lmplz + build_binary": "KenLM's two programs turn text into an ARPA file, and that file into "
    "a binary model.",
    "lmplz, text to intermediate files": "KenLM estimates the model but writes no ARPA file. Its "
    "time includes reading and writing, while jaxlm starts from ids and keeps the model in memory.",
    "lmplz's ARPA step": "The last step of `lmplz`, which writes a finished model as text.",
    "build_binary": "KenLM's program that turns an ARPA file into a binary model.",
    "KenLM, one thread": "`kenlm_benchmark` scores ids on one thread, without the time to load.",
    "KenLM, all threads": "`kenlm_benchmark` scores ids with a thread for each core.",
    "KenLM's queries, one thread": "KenLM cannot sample, so its queries per second stand against "
    "jaxlm's sampled tokens per second.",
    "KenLM's Python module": "A Python loop calls `kenlm.Model.score` once for each line.",
    "KenLM, -q 8 -b 8 trie": "KenLM's trie with 8-bit weights scores ids on all the cores.",
    "KenLM, -q 8 -b 8 -a 22 trie": "The same trie has compressed pointers too.",
    "PyTorch eager": "The same network trains with Adam in PyTorch's default mode.",
    "PyTorch eager, one thread": "PyTorch uses one thread, which can suit a small network.",
    "PyTorch eager, fused Adam": "PyTorch uses its fused implementation of Adam.",
    "PyTorch compiled": "PyTorch computes the loss under `torch.compile`, with fused Adam.",
    "PyTorch as a CUDA graph": "PyTorch replays a captured training step on a GPU.",
    "NLTK": "`nltk.lm` fits a maximum-likelihood trigram and scores the same lines.",
    "pyctcdecode": "Its beam search uses a KenLM trigram of words and the default pruning.",
    "pyctcdecode, pruning less": "It keeps labels down to a log-probability of -10 instead of -5.",
    "greedy, no model": "The likeliest label of each frame is taken, without a search.",
    "tokengrams": "Its suffix array is built on all the cores, and counts one phrase a call.",
    "tokengrams on all cores": "A forked worker on each core counts one phrase a call.",
    "Counter": "Python's `collections.Counter` counts tuples of ids.",
    "np.unique": "NumPy sorts and counts integer keys, one order at a time. It builds no index.",
    "bare sort": "A compiled sort of one 64-bit key for each token and order does nothing else.",
    "bare gather": "One random entry of a large table is read for each token and order.",
    "one after another": "One compiled program runs once for each model.",
    "all scores at once": "Every label's score for every token is kept before they are added up.",
}
_COLUMNS = (
    "A rate is the median over the samples, with the slowest and the fastest sample as its range. "
    "The variants of a race take turns, after a warm-up that includes compilation. **A call** is "
    "the latency of one call, and **Memory** is the most that the work adds to the memory in use. "
    "In the rows of `jaxlm bench`, it also includes the model and the inputs."
)
_BATCHES = (
    "A curve **levels off** at the smallest batch size that reaches 80% of its best rate. If that "
    "is the largest size measured, the curve is still rising."
)
_ROOFLINE = (
    "**FLOP/s** and **Bytes/s** divide the operations of a call, and the bytes that it must read "
    "and write, by its time. Three limits are measured in turns with the work: **dispatch** is the "
    "time of a call that does nothing, **memory** is the bandwidth on as much data as the call "
    "moves (or the rate of lookups in a cached table, if that allows less), and **arithmetic** is "
    "the rate of a large matrix product in the same dtype. **Limit** "
    "names the one that allows the lowest rate, and **Share** is the measured rate over that rate. "
    "A low share means that the time goes to something else, such as dependent random reads, "
    "integer work or operations that are too small to use the whole device."
)


def markdown(found: list[Row]) -> str:
    """Define the systems that appear in `found`, and the columns of their tables."""
    results = [row.result for row in found]
    blocks = [systems(found), _COLUMNS]
    if any((m.axis or "").endswith("a call") for m in results):
        blocks.append(_BATCHES)
    if any(m.roofline for m in results):
        blocks.append(_ROOFLINE)
    return "\n\n".join(filter(None, blocks))


def systems(found: list[Row]) -> str:
    names = {row.result.system for row in found}
    peers = {row.result.system for row in found if row.result.study in _SUITE}
    shown = (names & _LOOPS.keys()) | (peers & _PEERS.keys())
    return "\n".join(f"- **{n}**: {text}" for n, text in (_LOOPS | _PEERS).items() if n in shown)
