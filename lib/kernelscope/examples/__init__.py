"""What the notebooks study when they are given no code: a folder for each. docs/api.md lists the public names."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
