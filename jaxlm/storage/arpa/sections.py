from jaxlm.storage.model_file import describes_tokens as has_comment  # noqa: F401
