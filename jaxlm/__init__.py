"""Classic language models as pure JAX functions."""

import lazy_loader

from jaxlm.runtime import forks  # noqa: F401  (it must see every fork from now on)

__version__ = "0.1.0"

# The public names are listed in `__init__.pyi`, and imported on first use, so that the command
# line can answer without starting JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
