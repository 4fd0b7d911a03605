"""Moved to `blocks` and `scoring`."""

from jaxlm.inference.blocks import query_positions as each_block  # noqa: F401
from jaxlm.inference.scoring import token_log_probs  # noqa: F401
from jaxlm.model import distribution_width, scoring_width  # noqa: F401
