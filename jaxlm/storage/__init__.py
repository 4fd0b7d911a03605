"""Save and load models, as model files and as ARPA files."""
