"""Importing this package registers the converters. An op without one is decomposed and offered again."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
