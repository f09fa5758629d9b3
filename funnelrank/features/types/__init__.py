"""The types of feature, a class to a module. Every module here is loaded, and so registers its type."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
