"""The user's folders. Nothing is ever written inside the installed package."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """For what can be built again."""
    import platformdirs

    return Path(os.environ.get("TILEBOOK_CACHE_DIR") or platformdirs.user_cache_dir("tilebook")).expanduser().absolute()


def data_folder() -> Path:
    """For what would be a loss."""
    import platformdirs

    return Path(platformdirs.user_data_dir("tilebook"))
