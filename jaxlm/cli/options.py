"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Corpus = Annotated[
    list[str], Argument(metavar="CORPUS...", help="Text files, one sentence a line; - is stdin.")
]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="A file made by `jaxlm train`.")]
Out = Annotated[str, Option(metavar="MODEL", help="The model file to write.")]
Unit = Annotated[str, Option(metavar="word|char|byte", help="What a token is.")]
MinCount = Annotated[int, Option(metavar="K", help="Tokens seen fewer times become <unk>.")]
MaxVocab = Annotated[
    int | None, Option(metavar="N", help="Keep N tokens at most, </s> and <unk> included.")
]
Vocab = Annotated[str | None, Option(metavar="FILE", help="The vocabulary, one token a line.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The encoding of text files, if not UTF-8.")
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, gpu, tpu, or one like gpu:1.")]
Seed = Annotated[int, Option(metavar="N", help="Fixes every random choice.")]
Json = Annotated[bool, Option("--json", help="Print JSON. A number that is not finite is null.")]
