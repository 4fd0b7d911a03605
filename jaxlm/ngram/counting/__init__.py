"""Count the n-grams of a corpus.

`count` takes a stream that fits the device through `kernel` to `counts`. A longer stream is
`chunked`, and its chunks are added up as sorted `runs`, which a `count_file` stores.
"""
