"""One core of the software chip on a test bench: tiles are placed in its buffers, and instructions are called by name.

The C++ is built once. Its tiles get their forms at run time, so a new shape or dtype needs no new build.
"""

import ctypes
import functools
import random
import re
from ctypes import POINTER, c_bool, c_double, c_int, c_int64, c_uint64, c_void_p

import torch

from tilebook.ascend.worker import Worker
from tilebook.softchip import build, launch
from tilebook.softchip.memory import Memory
from tilebook.softchip.native import Chip

# These lists follow the enums of chip.h.
F32, F16, BF16, I64, I32, U32 = torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint32
I16, U16, I8, U8 = torch.int16, torch.uint16, torch.int8, torch.uint8
DTYPES = [F32, F16, BF16, I64, I32, U32, I16, U16, I8, U8]
BUFFERS = ["Vec", "Mat", "Left", "Right", "Acc", "Bias", "Scaling"]
ORDERS = ["Rows", "Columns", "ColumnStrips", "RowStrips"]
ROUNDINGS = ["NONE", "RINT", "ROUND", "FLOOR", "CEIL", "TRUNC", "ODD"]
PADS = [None, 0.0, torch.inf, -torch.inf]
S, V, M, MTE1, MTE2, MTE3, FIX = range(7)
UNWRITTEN = -1  # a byte's doubt, as an int16
SEEDS = 6


def _each(names, arguments):
    return {name: f"{name}({arguments})" for name in names.split()}


def _typed(names, arguments):
    """These take their scalar in the type of the tile `typed`."""
    return {name: f"with_type(t[0], [](auto typed) {{ {name}({arguments}); }})" for name in names.split()}


def _with_source(names, rest=""):
    return _typed(names, f"t[0], (static_cast<chip::Tile &>(typed) = t[1], typed), x{rest}")


_RELU, _ADD = "ReluPreMode::NormalRelu", "AtomicType::AtomicAdd"
_LISTS = "t[0], executed, t[1], t[2], t[3]"
# A call has the tiles t, the scalar x, the integers n and the global tensor g.
CALLS = {
    **_each("TABS TEXP TLOG TNOT TSQRT TRSQRT TRECIP TCOLMAX TCOLMIN TCOLPROD", "t[0], t[1]"),
    **_each("TMOV TROWEXPAND TCOLEXPAND TFILLPAD TFILLPAD_EXPAND", "t[0], t[1]"),
    **_each("TADD TSUB TMUL TDIV TMAX TMIN TREM TFMOD TSHL TSHR TAND TOR TTRANS TSCATTER", "t[0], t[1], t[2]"),
    **_each("TROWEXPANDADD TROWEXPANDSUB TROWEXPANDMUL TROWEXPANDDIV TROWEXPANDMAX TROWEXPANDMIN", "t[0], t[1], t[2]"),
    **_each("TROWEXPANDEXPDIF TCOLEXPANDEXPDIF TPARTADD TPARTMUL TPARTMAX TPARTMIN", "t[0], t[1], t[2]"),
    **_each("TROWSUM TROWPROD TROWMAX TROWMIN TMATMUL", "t[0], t[1], t[2]"),
    **_each("TXOR TPRELU TGATHER TSORT32 TMATMUL_BIAS", "t[0], t[1], t[2], t[3]"),
    **_with_source("TADDS TSUBS TMULS TDIVS TMAXS TMINS TREMS TFMODS TSHLS TSHRS TANDS TORS TLRELU"),
    **_with_source("TXORS", ", t[2]"),
    **_typed("TEXPANDS", "typed, x"),
    "TCMPS": "with_type(t[1], [](auto typed) { TCMPS(t[0], typed, x, CmpMode(n[0])); })",
    "TCMP": "TCMP(t[0], t[1], t[2], CmpMode(n[0]))",
    "TSEL": "TSEL(t[0], t[1], t[2], t[3], t[4])",
    "TCOLSUM": "TCOLSUM(t[0], t[1], t[2], true)",
    "TCVT": "TCVT(t[0], t[1], RoundMode(n[0]), SaturationMode::OFF)",
    "TASSIGN": "TASSIGN(t[0], t[1].address), TMOV(t[2], t[0])",
    "TCI": "n[0] ? TCI<void, int, 1>(t[0], x) : TCI<void, int, 0>(t[0], x)",
    "TTRI": "n[0] ? TTRI<void, 1>(t[0], n[1]) : TTRI<void, 0>(t[0], n[1])",
    **{
        f"TGATHER {pattern}": f"TGATHER<void, void, MaskPattern::P{pattern}>(t[0], t[1])"
        for pattern in ("0101", "1010", "0001", "0010", "0100", "1000", "1111")
    },
    "TMRGSORT": "TMRGSORT(t[0], t[1], n[0])",
    "TMRGSORT 2": f"TMRGSORT<void, void, void, void, false>({_LISTS})",
    "TMRGSORT 3": f"TMRGSORT<void, void, void, void, void, false>({_LISTS}, t[4])",
    "TMRGSORT 4": f"TMRGSORT<void, void, void, void, void, void, false>({_LISTS}, t[4], t[5])",
    "TLOAD": "TLOAD(t[0], g)",
    "TSTORE": "TSTORE(g, t[0])",
    "TSTORE add": f"TSTORE<void, void, {_ADD}>(g, t[0])",
    "TSTORE relu": f"TSTORE<void, void, AtomicType::AtomicNone, {_RELU}>(g, t[0], n[2])",
    "TSTORE_FP": f"TSTORE_FP<void, void, void, AtomicType::AtomicNone, {_RELU}>(g, t[0], t[1])",
    "TMATMUL_ACC": "TMATMUL_ACC(t[0], t[0], t[1], t[2])",
    **_each("TEXTRACT TINSERT", "t[0], t[1], n[0], n[1]"),
    **{
        f"{name} relu": f"{name}<void, void, {_RELU}>(t[0], t[1], n[2], n[0], n[1])" for name in ("TEXTRACT", "TINSERT")
    },
    **{
        name: f"{name}<void, void, void, {_RELU}>(t[0], t[1], t[2], n[0], n[1])"
        for name in ("TEXTRACT_FP", "TINSERT_FP")
    },
    # What PyPTO 9.1 added.
    **_each("TNEG", "t[0], t[1]"),
    **_each("TCOLEXPANDADD TCOLEXPANDSUB TCOLEXPANDMUL TCOLEXPANDDIV TCOLEXPANDMAX TCOLEXPANDMIN", "t[0], t[1], t[2]"),
    **_each("TROWARGMAX TROWARGMIN TCOLARGMAX TCOLARGMIN TPOW TDEQUANT", "t[0], t[1], t[2], t[3]"),
    **_each("TPARTARGMAX TPARTARGMIN", "t[0], t[1], t[2], t[3], t[4], t[5]"),
    **_with_source("TPOWS", ", t[2]"),
    **_typed("TSELS", "typed, t[1], t[2], t[3], x"),
    "TAXPY": "TAXPY(t[0], t[1], x)",
    "TDIVS from": "TDIVS(t[0], x, t[1])",
    "TQUANT": "TQUANT<QuantType::INT8_ASYM>(t[0], t[1], t[2], t[3], n[0] ? &t[4] : nullptr)",
    "TCVT wrapping": "TCVT(t[0], t[1], t[2], RoundMode::CAST_TRUNC, SaturationMode::OFF)",
    "tf32": "TileLeft<float, 16, 16>().SetMadTF32Mode(RoundMode::CAST_RINT)",
    "set_flag": "set_flag(n[0], n[1], n[2])",
    "wait_flag": "wait_flag(n[0], n[1], n[2])",
    "barrier": "pipe_barrier(PIPE_ALL)",
    "copy_word": "*(int *)n[0] = *(int *)n[1]",
    "spin": "chip::start_clock(); while (true) ++*(int *)n[0]",
    "end_task": "chip::require_defined_scalars(), chip::require_flags_consumed(), chip::require_defined_arguments()",
}
_SOURCE = """
using namespace pto;
template <class T> struct Typed : chip::Tile { using DType = T; };
template <class F> void with_type(In tile, F f) {
    chip::Type type = tile.form->type;
    if (type == chip::Type::F32) f(Typed<float>{tile});
    else if (type == chip::Type::F16) f(Typed<half>{tile});
    else if (type == chip::Type::I32) f(Typed<int32_t>{tile});
    else f(Typed<int16_t>{tile});
}
MrgSortExecutedNumList executed;
extern "C" {
chip::Tile t[6];
chip::Global g;
double x;
int64_t n[3];
void reset() { chip::reset_buffers(), chip::at(1); }
void *start_of(int region) { return region < 0 ? chip::local : chip::regions[region].data; }
chip::Span bytes_of(int buffer) { return chip::touch(chip::Buffer(buffer), 0, chip::CAPACITY[buffer], chip::Read); }
"""


class Form(ctypes.Structure):
    _fields_ = [(name, c_int) for name in ("buffer", "type", "order", "rows", "cols")]
    _fields_ += [("pad", c_int64), ("padded_to_fractal", c_bool), ("fixed", c_bool), ("compact", c_bool)]


class Tile(ctypes.Structure):
    """`data` and `doubts` show the whole tile as plain rows, and `valid` is the slice of its valid part."""

    _fields_ = [("form", POINTER(Form)), ("address", c_uint64), ("rows", c_int), ("cols", c_int), ("k_aligned", c_bool)]

    @property
    def valid(self):
        return slice(self.rows), slice(self.cols)

    @property
    def values(self):
        return self.data[self.valid].clone()

    @property
    def in_doubt(self):
        return self.doubts.any(-1)


class Global(ctypes.Structure):
    _fields_ = [("type", c_int), ("strips", c_bool), ("address", c_uint64), ("shape", c_int64 * 5)]
    _fields_ += [("stride", c_int64 * 5)]


class _Span(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("doubts", c_void_p)]


def _at(address, count, dtype):
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


@functools.cache
def _built():
    declarations = re.sub(r'#pragma once|#include "chip.h"', "", (build.HERE / "core/core.h").read_text())
    calls = "".join(f"void call_{number}() {{ {call}; }}\n" for number, call in enumerate(CALLS.values()))
    later = (build.HERE / "include/pto/isa-9.1.h").read_text().replace("#pragma once", "")
    declarations += f"#if PTO_ISA < 91\n{later}#endif\n"
    return launch.prepare(), build.shared_object(f"{declarations}{_SOURCE}{calls}}}\n")


class Core:
    def __init__(self):
        library, code = _built()
        self._chip, self._code = Chip(library), ctypes.CDLL(str(code))
        self._code.start_of.restype, self._code.bytes_of.restype = c_uint64, _Span
        self.local = self._code.start_of(-1)
        self.reset()

    def reset(self):
        """Begin a task, with every buffer undefined."""
        self._code.reset()
        self._ends, self._spans = dict.fromkeys(BUFFERS, 0), {}

    def seeds(self, count=SEEDS):
        for seed in range(count):
            self.reset()
            random.seed(seed)
            torch.manual_seed(seed)
            yield seed

    def empty(self, shape, dtype, valid=None, buffer="Vec", order="Rows", at=None, pad=None, **flags):
        if buffer not in self._spans:
            self._spans[buffer] = self._code.bytes_of(BUFFERS.index(buffer))
        span, size = self._spans[buffer], shape[0] * shape[1] * dtype.itemsize
        if at is None:
            at, self._ends[buffer] = self._ends[buffer], self._ends[buffer] + up(size, 32)
        form = Form(BUFFERS.index(buffer), DTYPES.index(dtype), ORDERS.index(order), *shape, PADS.index(pad), **flags)
        tile = Tile(ctypes.pointer(form), self.local + at, *(valid or shape), True)
        tile.data = _at(span.data + at, size, U8).view(dtype).view(shape)
        tile.doubts = _at(span.doubts + 2 * at, size, I16).view(*shape, -1)
        return tile

    def holding(self, values, shape=None, **options):
        """A tile whose valid part is `values`. The rest is undefined, and by default there is some."""
        tile = self.empty(shape or room_for(values.shape, values.dtype), values.dtype, values.shape, **options)
        tile.data[tile.valid], tile.doubts[tile.valid] = values, 0
        return tile

    def result(self, valid, dtype, shape=None, **options):
        """A tile that is full of 77, so that a write past its valid part shows."""
        tile = self.empty(shape or room_for(valid, dtype), dtype, valid, **options)
        tile.data[:], tile.doubts[:] = 77, 0
        return tile

    def map(self, *tensors):
        """Copies of the tensors in global memory. Each has its `address` there."""
        self._memory = Memory(tensors)
        self._chip.map(self._memory, [f"tensor{index}" for index in range(len(tensors))], 0)
        self._mapped = self._memory.tensors()
        for index, tensor in enumerate(self._mapped):
            tensor.address = self._code.start_of(index)
        return self._mapped

    def window(self, view):
        """A view of a mapped tensor, as the chip names it."""
        base = next(t for t in self._mapped if 0 <= view.data_ptr() - t.data_ptr() < t.nbytes)
        address, missing = base.address + view.data_ptr() - base.data_ptr(), 5 - view.dim()
        shape, stride = (*[1] * missing, *view.shape), (*[0] * missing, *view.stride())
        return Global(DTYPES.index(view.dtype), False, address, shape, stride)

    def attempt(self, name, *tiles, x=0, n=(), g=None, seconds=5):
        """The call's finding, or None. Nothing orders it after earlier calls."""
        (Tile * 6).in_dll(self._code, "t")[: len(tiles)] = tiles
        (c_int64 * 3).in_dll(self._code, "n")[: len(n)] = n
        (Global * 1).in_dll(self._code, "g")[0] = g or Global()
        c_double.in_dll(self._code, "x").value = x
        return self._chip.run(seconds, self._code[f"call_{list(CALLS).index(name)}"])

    def run(self, name, *tiles, **arguments):
        finding = self.attempt(name, *tiles, **arguments)
        assert finding is None, (name, finding)
        self.attempt("barrier")

    def refuses(self, kind, words, name, *tiles, **arguments):
        finding = self.attempt(name, *tiles, **arguments)
        assert finding and finding.kind == kind and words in finding.problem, (name, finding)


def on_a_core(test):
    """Runs `test(core)` in a worker, since the library is never loaded into the main process."""

    def in_a_worker():
        _built()
        with Worker(lambda: test(Core())) as worker:
            worker.result()

    return in_a_worker


def up(size, step):
    return -(-size // step) * step


def room_for(valid, dtype):
    """The shape of a tile, with seeded spare rows and blocks."""
    block = 32 // dtype.itemsize
    return valid[0] + random.randint(0, 2), up(valid[1], block) + block * random.randint(0, 2)


def tail():
    return random.randint(1, 9), random.choice([random.randint(1, 40), random.randint(41, 300)])


def numbers(shape, dtype, low=-9, high=9):
    if dtype.is_floating_point:
        return torch.empty(shape).uniform_(low, high).to(dtype)
    return torch.randint(low, high + 1, shape).to(dtype)


def expect(tile, wanted, ulps=0, whole_blocks=False):
    """The tile starts with `wanted`, all defined. The rest of it, past the last block if so asked, is still 77."""
    rows, cols = wanted.shape
    assert not tile.in_doubt[:rows, :cols].any()
    rtol = ulps and ulps * torch.finfo(tile.data.dtype).eps
    torch.testing.assert_close(tile.data[:rows, :cols], wanted.to(tile.data.dtype), rtol=rtol, atol=0, equal_nan=True)
    rest = (tile.data != 77) | tile.in_doubt
    rest[:rows, : up(cols, 32 // tile.data.itemsize) if whole_blocks else cols] = False
    assert not rest.any()
