"""Learned image registration whose results are plain SimpleITK transforms."""

import lazy_loader

__version__ = "0.3.0"

# The names are listed in __init__.pyi and imported on first use, which keeps `--help` quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
