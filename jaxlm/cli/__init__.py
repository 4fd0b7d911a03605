"""The `jaxlm` command: its table of subcommands, and its handling of errors and warnings.

The command modules import JAX, NumPy and PyArrow only inside their functions, so `--help` is fast.
"""

import atexit
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Annotated, Any, NoReturn

import typer

import jaxlm
from jaxlm.cli import (
    applications,
    bench,
    generation,
    model_files,
    scoring,
    searching,
    startup,
    train_neural,
    train_ngram,
)
from jaxlm.cli.options import with_groups
from jaxlm.cli.output import as_flags, note
from jaxlm.errors import InputError, is_exhaustion

_TRAINERS: dict[str, Callable[..., None]] = {
    "ngram": train_ngram.train_ngram,
    "skipgram": train_ngram.train_skipgram,
    "classes": train_ngram.train_classes,
    "topics": train_ngram.train_topics,
    "loglinear": train_neural.train_loglinear,
    "mlp": train_neural.train_mlp,
    "classifier": applications.train_classifier,
}
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": applications.demo,
    "count": train_ngram.count,
    "index": searching.index,
    "find": searching.find,
    "overlap": searching.overlap,
    "eval": scoring.evaluate,
    "score": scoring.score,
    "sample": generation.sample,
    "next": generation.next_tokens,
    "mix": model_files.mix,
    "compare": scoring.compare,
    "calibrate": scoring.calibrate,
    "plot": model_files.plot,
    "neighbours": model_files.neighbours,
    "rank": applications.rank,
    "classify": applications.classify,
    "correct": applications.correct,
    "compress": applications.compress,
    "decompress": applications.decompress,
    "convert": model_files.convert,
    "prune": model_files.prune,
    "split": train_ngram.split,
    "info": model_files.info,
    "profile": model_files.profile,
    "bench": bench.bench,
}
# The status that a shell reports for a program that SIGPIPE ended.
_CLOSED_PIPE = 141
# The number of new objects after which Python looks for reference cycles.
_YOUNG_OBJECTS = 100_000
# How long a thread may keep Python's lock while another waits for it.
_SWITCH_SECONDS = 1e-4


def _print_version(asked: bool) -> bool:
    if asked:
        print(f"jaxlm {jaxlm.__version__}")
        raise typer.Exit
    return asked


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@cache
def parser(*words: str) -> Any:
    """Return the root of the command line, with only the subcommand that `words` name, if any.

    Typer takes longer to prepare all the subcommands than a small corpus takes to count.
    """
    app = typer.Typer(
        help="Classic language models as pure JAX functions.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    train = typer.Typer(help="Train a model on text.", no_args_is_help=True, rich_markup_mode=None)
    app.add_typer(train, name="train")
    for group, prefix, commands in (train, ("train",), _TRAINERS), (app, (), _COMMANDS):
        for name, command in commands.items():
            if words in ((), (*prefix, name)):
                group.command(name)(with_groups(command))
    return typer.main.get_command(app)


def main() -> None:
    """Set up the signals and streams of the process, and run the command in `sys.argv`."""
    # JAX has so many lasting objects that collecting garbage slows both its import and the exit.
    gc.set_threshold(_YOUNG_OBJECTS)
    atexit.register(gc.freeze)
    # Threads that tokenize need Python's lock briefly but often, while another imports JAX.
    sys.setswitchinterval(_SWITCH_SECONDS)
    # Exiting by an exception lets a half-written file be removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if sys.stdout is None:
        _fail(f"Standard output is closed; send it to {os.devnull} instead.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    with startup.ending_together():
        run(sys.argv[1:])


def run(arguments: Sequence[str]) -> None:
    """Run one command, and print each warning, or an error that a user can fix, as one line."""
    words = _subcommand(arguments)
    root = parser(*words)
    translate = partial(as_flags, flags=_flags_of(root, words))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(translate(f"warning: {message}"))
            try:
                root(arguments, prog_name="jaxlm")
            except SystemExit as stop:  # Typer turns a closed pipe into an error status.
                raise stop.__context__ if isinstance(stop.__context__, OSError) else stop from None
            finally:
                sys.stdout.flush()
    except InputError as error:
        _fail(translate(str(error)))
    except OSError as error:
        # Python would flush standard output again as it exits, and print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            sys.exit(_CLOSED_PIPE)
        _fail(f"{error}. Check the path, its permissions and the free space.")
    except (MemoryError, RuntimeError, ValueError) as error:
        if not is_exhaustion(error) and not isinstance(error, MemoryError):
            raise
        _fail("Out of memory. Use less text, a smaller model or batch, or a larger device.")


def _subcommand(arguments: Sequence[str]) -> Sequence[str]:
    """Return the first arguments, if they name a subcommand."""
    match arguments:
        case ["train", name, *_] if name in _TRAINERS:
            return arguments[:2]
        case [name, *_] if name in _COMMANDS:
            return arguments[:1]
    return ()


def _flags_of(command: Any, words: Sequence[str]) -> set[str]:
    for word in words:
        command = command.commands[word]
    return {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)  # Unlike a note, this prints in every process.
    raise SystemExit(1) from InputError(message)
