"""YOLO detectors on minidl. Boxes are x1, y1, x2, y2 in pixels of the upright image.

api.py lists the names. They load on first use, so that `minidl --help` and the decoding processes start quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detection.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        names = vars(importlib.import_module("detection.api"))
        if name == "__all__":
            return [name for name in names if not name.startswith("_")]
        if name not in names:
            raise AttributeError(f"module 'detection' has no attribute {name!r}")
        return names[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
