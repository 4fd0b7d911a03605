"""Temporary: import from `arpa_tokens`."""

from jaxlm.storage.arpa_tokens import TokenOptions

__all__ = ["TokenOptions"]
