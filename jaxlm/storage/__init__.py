"""Files that jaxlm writes and reads back."""
