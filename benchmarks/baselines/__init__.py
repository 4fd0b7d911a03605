"""The slow forms and the peers that studies measure jaxlm against."""
