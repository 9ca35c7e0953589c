"""Tile shapes and options. They change no value, but kernels read them back and some checks need them."""

from collections.abc import Callable
from typing import Any

import pypto

from tilebook.emu.ops.base import constants, stands_for
from tilebook.emu.scalar import value_of
from tilebook.emu.state import current
from tilebook.emu.tile import OPERATIONS

_TILES = ("vec_tile_shapes", "cube_tile_shapes")
_GETTERS = {f"{kind}_options": f"get_{kind}_options" for kind in ("pass", "host", "codegen", "debug", "verify")}
_GETTERS["operation_options"] = "experimental.get_operation_options"


@stands_for("set_options")  # set_pass_options and its kin all end here
def set_options(**groups: Any) -> None:
    settings = dict(current.run.settings)  # a loop keeps the old one, to restore
    for name, value in groups.items():
        if isinstance(value, dict):
            settings[name] = {**settings.get(name, {}), **value}
        elif value is not None:
            settings[name] = _cube_tiles(*value) if name == "cube_tile_shapes" else value
    current.run.settings = settings


def _cube_tiles(m: Any, k: Any, n: Any, enable_split_k: bool = False) -> tuple[Any, ...]:
    return constants(m), constants([*k, k[1]][:3]), constants(n), enable_split_k


@stands_for("set_vec_tile_shapes")
def set_vec_tile_shapes(*sizes: Any) -> None:
    set_options(vec_tile_shapes=constants(sizes))


@stands_for("set_cube_tile_shapes")
def set_cube_tile_shapes(m: Any, k: Any, n: Any, enable_split_k: bool = False) -> None:
    set_options(cube_tile_shapes=(m, k, n, enable_split_k))


@stands_for("options.__enter__")
def enter_options(options: Any) -> Any:
    current.run.outer_settings.append(current.run.settings)
    set_options(**vars(options))
    return options


@stands_for("options.__exit__")
def exit_options(options: Any, *exception: Any) -> None:
    current.run.settings = current.run.outer_settings.pop()


def _getter(name: str, path: str) -> Callable[[], Any]:
    def get() -> Any:
        run, current.run = current.run, None  # type: ignore[assignment]  # so that PyPTO's own getter answers
        try:
            before = getattr(pypto.experimental if "." in path else pypto, path.split(".")[-1])()
        finally:
            current.run = run
        return run.settings.get(name, before) if name in _TILES else {**before, **run.settings.get(name, {})}

    return get


for _name, _path in {**_GETTERS, **{name: f"get_{name}" for name in _TILES}}.items():
    OPERATIONS[_path] = _getter(_name, _path)


@stands_for(
    *("set_matrix_size", "set_semantic_label", "set_print_options", "reset_options", "set_global_config"),
    *("set_pass_config", "set_pass_default_config", "pass_verify_save"),
)
def for_the_compiler(*args: Any, **kwargs: Any) -> None:
    """These speak to PyPTO's compiler, which is not running and must be left as it was."""


@stands_for("pass_verify_print")
def pass_verify_print(*values: Any, cond: Any = 1) -> None:
    if value_of(cond):
        print(*values, sep="")
