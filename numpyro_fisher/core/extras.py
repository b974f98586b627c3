"""Importing the modules that need an optional extra."""

import importlib
from typing import Any


def with_equinox(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != "equinox":
            raise
        raise ImportError('Networks need Equinox: pip install "numpyro-fisher[networks]"') from None
