"""ATen ops written in terms of simpler ones. Every file here registers its own when imported."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
