"""A throughput lab: time jaxlm's models at any shape, or race functions of your own."""

import lazy_loader

# The names are listed in `__init__.pyi`. Reading results or drawing a report does not start JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
