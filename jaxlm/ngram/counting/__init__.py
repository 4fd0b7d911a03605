"""Count the n-grams of a corpus.

`count` takes a stream that fits the device through `kernel` to `counts`. A longer stream goes
through `chunked`, which uses `exchange` on a mesh, and an `accumulator` adds up the chunks as
sorted `runs`. `corpus` adds up texts and `count_file`s that have different vocabularies.
"""
