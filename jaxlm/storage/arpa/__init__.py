"""The ARPA text format of back-off models. `docs/arpa.md` says what is read and written."""
