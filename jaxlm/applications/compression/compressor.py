from jaxlm.applications.compression import compress, decompress  # noqa: F401
