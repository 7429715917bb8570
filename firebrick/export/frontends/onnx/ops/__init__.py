"""The meaning of each ONNX op. Every file here is imported, and adds its ops to the table."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
