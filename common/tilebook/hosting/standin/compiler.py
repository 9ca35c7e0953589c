"""torch.compile and torchair, its back end for the NPU. With the stand-in, a compiled model runs eagerly."""

import importlib.machinery
import types
from collections.abc import Callable
from typing import Any


class CompilerConfig:
    """Takes any setting, at any depth, as in `config.debug.graph_dump.type = "py"`. None bears on values."""

    def __getattr__(self, name: str) -> "CompilerConfig":
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, group := CompilerConfig())
        return group


def get_npu_backend(**options: Any) -> Callable[..., Any]:
    return lambda graph, example_inputs: graph


def compile_to_itself(model: Any = None, **options: Any) -> Any:
    """For torch.compile, whose tracer would need the chip's own runtime."""
    return compile_to_itself if model is None else model


def torchair_modules() -> dict[str, types.ModuleType]:
    """By the names that they are imported under."""
    names = "torchair", "torchair.configs", "torchair.configs.compiler_config"
    top, configs, inner = modules = [types.ModuleType(name) for name in names]
    for module in modules:
        module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None, is_package=True)
        vars(module).update(__path__=[], CompilerConfig=CompilerConfig)
    vars(top).update(configs=configs, get_npu_backend=get_npu_backend)
    vars(configs).update(compiler_config=inner)
    return dict(zip(names, modules, strict=True))
