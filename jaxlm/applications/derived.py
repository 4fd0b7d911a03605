from jaxlm.applications.mix_and_prune import mix, prune  # noqa: F401
