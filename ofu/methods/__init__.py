"""The adaptation methods: a folder for each family, and the registry that names them."""

from ofu.methods.registry import (
    DEFAULT,
    RECIPES,
    Choice,
    make_method,
    options_of,
    register_method,
    shared_options,
)

__all__ = ["DEFAULT", "RECIPES", "Choice", "make_method", "options_of", "register_method", "shared_options"]
