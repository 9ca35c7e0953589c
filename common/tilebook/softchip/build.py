"""Builds with g++: the chip's library and a precompiled header once, and each kernel's device code when it is new."""

import functools
import itertools
import re
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from tilebook.ascend import devicecode, private
from tilebook.environment import builds, versions
from tilebook.environment.host_compiler import compile_source, identity, require_built
from tilebook.environment.supervisor import Supervisor
from tilebook.errors import UnsupportedError

HERE = Path(__file__).parent

_COMMON = ["-std=c++17", "-fPIC"]
_LIBRARY = [*_COMMON, "-O2", "-march=native", "-ftree-vectorize", "-fvect-cost-model=dynamic", "-fno-math-errno"]
_LIBRARY += ["-fno-trapping-math", "-fno-strict-aliasing", "-fno-semantic-interposition"]
# A kernel only calls the library, so it is built for a quick compile. The sanitizer's flags make each access through
# a pointer call a function first, and core/scalar.cpp has those functions.
_KERNEL = [*_COMMON, "-O0", "-fpermissive", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]
_KERNEL += ["-fvisibility-inlines-hidden", "-fsanitize=kernel-address"]
_KERNEL += ["--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0", "--param=asan-globals=0"]
# Then come PyPTO's vector and cube headers. Its others are for convolutions, for several chips, or no longer used.
_PRELUDE = ["dialect.h", "aicore_runtime.h", "arch32/mte.h", "arch32/dynamic/mte_dyn.h"]
# `[aicore]` is no C++, and no macro can remove it. Forced inlining only slows the compile.
_DEVICE_ONLY = re.compile(r"\[ *(host, *)?aicore *\]|__attribute__\(\(always_inline\)\)")
_CUSTOM_PAD = re.compile(r"PadValueCustom\(\(\w+\)([-+.\de]+)\)")


class Leaf(NamedTuple):
    """One kind of task."""

    hash: int
    symbol: str
    first_site: int  # a site is a place in DeviceCode.instructions, counted from 1


def _isa() -> str:
    return f"-DPTO_ISA={versions.require_tried().isa.replace('.', '')}"


def _wheel_headers() -> Path:
    return private.library_folder() / "include"


@functools.cache
def _key(*folders: str) -> str:
    """Names all that a build depends on."""
    files = sorted(file for folder in folders for file in (HERE / folder).rglob("*.*"))
    settings = " ".join([identity(), versions.require_tried().name, *_LIBRARY, *_KERNEL, *_PRELUDE])
    return builds.digest(settings.encode(), *(file.read_bytes() for file in files))[:16]


def library() -> Path:
    def make(supervisor: Supervisor, target: Path) -> None:
        print("Building the software chip (once; about 10 s) ...", file=sys.stderr)
        whole = "".join(f'#include "{part.name}"\n' for part in sorted(HERE.glob("core/*.cpp")))
        folders = [f"-I{each}" for each in (HERE / "include", HERE / "core", _wheel_headers())]
        flags = [*_LIBRARY, _isa(), *folders, "-shared", "-ldl"]
        require_built(compile_source(supervisor, whole, target, flags))

    return builds.kept(f"chip-{_key('include', 'core')}.so", make)


def header() -> Path:
    """Our headers and PyPTO's, precompiled."""

    def make(supervisor: Supervisor, target: Path) -> None:
        for path in _wheel_headers().rglob("*.h"):
            copy = supervisor.folder / path.relative_to(_wheel_headers())
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(_DEVICE_ONLY.sub(" ", path.read_text(encoding="utf-8")), encoding="utf-8")
        everything = (supervisor.folder / "tileop/TileOpImpl.h").read_text(encoding="utf-8")
        names = [*_PRELUDE, *re.findall(r'#include "((?:utils|vector|cube)/(?!trans_data).*)"', everything)]
        source = "".join(f'#include "{name}"\n' for name in names)
        flags = [*_KERNEL, _isa(), f"-I{HERE / 'include'}", "-I.", "-Itileop", "-Itilefwk"]
        require_built(compile_source(supervisor, source, target, flags, "c++-header"))

    return builds.kept(f"header-{_key('include')}.h.gch", make)


def shared_object(source: str) -> Path:
    """`source` may use all that the header declares."""

    def make(supervisor: Supervisor, target: Path) -> None:
        flags = [*_KERNEL, _isa(), "-include", str(header().with_suffix("")), "-shared", "-s", "-nostdlib"]
        if problem := compile_source(supervisor, source, target, flags):
            raise UnsupportedError(f"the software chip cannot compile its device code: {problem}")

    return builds.kept(f"kernel-{builds.digest(_key('include').encode(), source.encode())}.so", make)


def _as_bits(pad: re.Match[str]) -> str:
    """A template argument must be a constant, which neither our half nor a cast of bits is in C++17."""
    (bits,) = struct.unpack("Q", struct.pack("d", float(pad[1])))
    return f"PadValue({bits}ull)" if bits else "PadValue::Zero"


def kernel(folder: Path) -> tuple[Path, list[Leaf]]:
    """The device code in PyPTO's output folder, as one shared object in which each call first gives its site."""
    sites, leaves, whole = itertools.count(1), list[Leaf](), ""
    for source in devicecode.sources(folder):
        leaf = Leaf(int(devicecode.task_hash(source)), f"task_{len(leaves)}", whole.count("chip::at(") + 1)
        leaves.append(leaf)
        source = devicecode.CALL.sub(lambda call: f"chip::at({next(sites)}); {call[0]}", source)
        # Names and comments are left out, so that kernels with the same code share a build.
        source = re.sub(r"void \w+\(CoreFuncParam", f"void {leaf.symbol}(CoreFuncParam", _DEVICE_ONLY.sub("", source))
        source = _CUSTOM_PAD.sub(_as_bits, source)
        whole += re.sub(r"(?m)^#(include|define __TILE_FWK).*|//.*", "", source)
    if "EXPR_" in whole:
        whole = next(folder.glob("*/kernel_aicpu/expression_0.h")).read_text() + whole
    return shared_object(whole), leaves
