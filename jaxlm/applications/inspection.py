from jaxlm.applications.plots import BigramTable, bigram_table, neighbours  # noqa: F401
from jaxlm.applications.profiling import Profile, profile  # noqa: F401
