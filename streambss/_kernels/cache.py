"""A numba disk cache that is invalidated by a change to any source file of the package.

numba's own cache depends only on the file that defines a kernel. After an upgrade, a kernel that
inlines another module's function or constant would keep running the old code.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

from numba.core.caching import FunctionCache, IndexDataCacheFile

PACKAGE_DIRECTORY = Path(__file__).parents[1]


@cache
def compute_package_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(path.relative_to(PACKAGE_DIRECTORY).as_posix().encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()


class PackageFunctionCache(FunctionCache):
    """The constructor raises `RuntimeError` if there is no writable cache directory."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp(), compute_package_digest()
        self._cache_file = IndexDataCacheFile(
            self.cache_path, self._impl.filename_base, source_stamp
        )
