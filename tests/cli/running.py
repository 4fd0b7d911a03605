import contextlib
import io
import json
import warnings
from typing import NamedTuple
from unittest import mock

import pytest

from jaxlm import cli


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        """The output as strict JSON, one value a line."""
        assert self.status == 0, self.err
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]


def run(*arguments, stdin=""):
    """Run the command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()))),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always", UserWarning)
        with pytest.raises(SystemExit) as exit:
            cli.run([str(argument) for argument in arguments])
    return Done(exit.value.code, out.getvalue(), err.getvalue())
