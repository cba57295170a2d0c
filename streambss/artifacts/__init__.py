"""Detection and local correction of artefacts: one module for each type, and one remover."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
