"""Lowers ATen graphs to the kernel IR. Every file here registers its rules when imported."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
