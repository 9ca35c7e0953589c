"""Run on the fake box: takes every operator through a real box's habits, and prints what went wrong, by habit."""

import collections
import inspect
import json
import math
import types
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch_npu
from torch._subclasses import FakeTensorMode
from torch_npu import habits

from tilebook import tiles
from tilebook.ascend import npu, private
from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.contract.operator import Backward, as_tuple
from tilebook.errors import UnsupportedError
from tilebook.runtime import backend_for, call

NC1HWC0 = 3
SMALL = 2**18  # elements in a case's shape

backend = backend_for("npu")
device, _ = backend.prepare()
found = collections.defaultdict(set)


def each_tensor(change, arguments):
    return tuple(change(value) if isinstance(value, torch.Tensor) else value for value in arguments)


def unnamed_code(value, seen):
    """The lambdas and generator expressions that a kernel can reach. PyPTO's new front end takes neither."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if private.is_nested_function(value):
        value = private.source_function(value)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from unnamed_code(item, seen)
    elif inspect.isfunction(value):
        file = Path(value.__code__.co_filename)
        if file != Path(tiles.__file__) and not file.with_name("spec.py").exists():
            return
        codes = [value.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
            if code.co_name in ("<lambda>", "<genexpr>"):
                yield f"{file.name}:{code.co_firstlineno}"
            for name in code.co_names:
                yield from unnamed_code(value.__globals__.get(name), seen)


def look_at_launch(operator, arguments, label):
    with backend.kernels_off() as kernels, mock.patch.object(habits, "record") as record:
        call.call(operator, arguments, "npu")
    for event in {each.args[0] for each in record.call_args_list} & {"fp64", "int64 %"}:
        found[event].add(label)
    for kernel, args, kwargs in kernels:
        found["lambdas"].update(unnamed_code((private.source_function(kernel), args, kwargs), set()))


def look_at_strides(operator, arguments, label):
    turned = each_tensor(lambda t: t.mT.contiguous().mT if t.dim() > 1 else t, arguments)
    try:
        real = as_tuple(operator.infer(**operator.named(turned)))
    except ValueError:  # a cache, say, must be contiguous
        return
    with FakeTensorMode():
        fakes = each_tensor(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device), turned)
        fake = as_tuple(operator.infer(**operator.named(fakes)))
    if [out.stride() for out in real] != [out.stride() for out in fake]:
        found["strides"].add(label)


def look_at_formats(operator, arguments, label):
    def results(format):
        given = each_tensor(lambda t: torch_npu.npu_format_cast(t.clone(), format), arguments)
        outputs = [torch_npu.npu_format_cast(out.zero_(), format) for out in call.allocate(operator, given)]
        call.launch(operator, outputs, given, "npu")
        return [t.cpu().double().nan_to_num(7) for t in (*outputs, *(given[i] for i in operator.changed_places))]

    if not all(map(torch.equal, results(2), results(NC1HWC0))):
        found["formats"].add(label)


def look_at(operator):
    cases = sorted((case for case in operator.cases if case.runs_on(cuda=False)), key=lambda c: math.prod(c.shape))
    backward = gradients_of(operator)
    has_backward_kernel = isinstance(operator.backward, Backward) and catalog.kernel_file(
        operator.folder, backward=True
    )
    passes = [operator, backward] if has_backward_kernel else [operator]
    for case in (case for case in cases if math.prod(case.shape) <= SMALL or case.quick):
        for dtype in case.dtypes[:1] + tuple(d for d in case.dtypes[1:] if not d.is_floating_point):
            for each in passes if case.check_gradients and dtype.is_floating_point else passes[:1]:
                try:
                    look_at_launch(each, each.arguments(case, dtype, device), f"{each.name} {case.name}")
                except UnsupportedError:
                    continue
    case = next((case for case in cases if case.quick and min(case.shape, default=0) > 1), cases[-1])
    row = runner.check(operator, case, case.dtypes[0], "npu", device)
    found["passed" if row["passed"] else "failed"].add(operator.name if row["passed"] else row["problem"])
    for each in passes:
        arguments = runner.arguments_for(each, case, case.dtypes[0], device, "npu")
        look_at_strides(each, arguments, each.name)
        look_at_formats(each, arguments, each.name)


warnings.simplefilter("ignore")
with mock.patch.object(npu, "time_us", return_value=1.0):
    for folder in catalog.all_samples():
        for operator in catalog.operators(folder):
            look_at(operator)
print(json.dumps({habit: sorted(labels) for habit, labels in found.items()}))
