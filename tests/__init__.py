"""Holds the checker that pytest applies to every annotated function of the package."""

from beartype import BeartypeConf, beartype


def check_shapes(function):
    if function.__name__ == "__init__":  # JAX rebuilds a pytree around leaves of any type
        return function
    return beartype(function, conf=BeartypeConf(is_pep484_tower=True))
