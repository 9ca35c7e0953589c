"""What this machine has, what is wrong with it, and the fix. Importing it loads neither torch nor pypto."""

from tilebook.environment.imports import require_imports

__all__ = ["require_imports"]
