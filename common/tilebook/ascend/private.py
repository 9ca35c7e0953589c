"""The one module that touches PyPTO's private names. Whoever ports tilebook to a new PyPTO starts here."""

import contextlib
import contextvars
import ctypes
import inspect
import json
import logging
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tilebook.environment import versions
from tilebook.tiling import chip

# Importing pypto turns on DEBUG logging for the whole process, unless the root logger has a handler already.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    import pypto
    from pypto.frontend.parser import entry
finally:
    logging.root.removeHandler(_placeholder)

RUN_LAST_FUNCTION = "_device_run_once_data_from_host"  # in pypto.runtime, for what `with pypto.function` built
SCHEDULER_FAILED = Path("scheduler-failed")  # a worker leaves this file if the scheduler did not end well

Kernel = Any  # what @pypto.frontend.jit returns
Handler = Callable[[Kernel, tuple[Any, ...], dict[str, Any]], None]


def source_function(kernel: Kernel) -> Callable[..., None]:
    """The Python function under @pypto.frontend.jit or @pypto.frontend.function."""
    return kernel._original_func


def split_arguments(
    kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any], list[Any]]:
    """A call's torch tensors, its other arguments by name, and the annotation of each tensor."""
    return kernel._parse_call_args(args, kwargs)


_handler: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("kernel_handler", default=None)
_open_handlers: list[Handler | None] = []
_patch_lock = threading.Lock()
_vendor_call = inspect.getattr_static(entry.JitCallableWrapper, "__call__")


def _intercepted_call(kernel: Kernel, *args: Any, **kwargs: Any) -> None:
    handler = _handler.get() or next((h for h in reversed(_open_handlers) if h), None)
    if handler is None:
        _vendor_call(kernel, *args, **kwargs)
    else:
        handler(kernel, args, kwargs)


@contextlib.contextmanager
def intercept(handler: Handler, *, all_threads: bool = False) -> Iterator[None]:
    """Send this thread's kernel calls to `handler(kernel, args, kwargs)`. PyPTO is as it was afterwards."""
    shared = handler if all_threads else None
    with _patch_lock:
        _open_handlers.append(shared)
        entry.JitCallableWrapper.__call__ = _intercepted_call
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
        with _patch_lock:
            _open_handlers.remove(shared)
            if not _open_handlers:
                entry.JitCallableWrapper.__call__ = _vendor_call


def library_folder() -> Path:
    """PyPTO's shared libraries, and the headers that its device code includes."""
    return Path(pypto.__file__).parent / "lib"


class HostProgram:
    """A call that PyPTO has compiled in this worker. Its device code is in the output folder."""

    def __init__(self, run: Callable[..., None], tensors: list[Any]) -> None:
        self._run, self._tensors = run, tensors

    def schedule(self, *, model: bool = False) -> int:
        """Run the chip's scheduler, which lists the tasks but runs none, and then the cost model if asked.

        Returns the bytes of workspace that a launch takes.
        """
        pypto.set_host_options(compile_stage=pypto.CompStage.ALL_COMPLETE)
        if not model and versions.require_tried().always_models:
            _configure_model(timeout_threshold=1)  # in cycles
        elif not model:
            pypto.config.set_options(runtime_options={"run_mode": pypto.RunMode.NPU.value})
        SCHEDULER_FAILED.touch()
        try:
            self._run(self._tensors, [])
        except RuntimeError as error:
            # The cost model starts once the scheduler has finished. It fails with no task, and on some that spill.
            if model or not any(word in str(error) for word in ("[SIMULATION]", "CostModel::")):
                raise
        finally:
            SCHEDULER_FAILED.unlink()
        # Asking changes the program: it gives temporaries of symbolic shape the room that a launch never gives them.
        operator = pypto.pypto_impl.OperatorBegin()
        pypto.pypto_impl.OperatorEnd(operator)
        return pypto.pypto_impl.GetWorkSpaceSize(operator, entry._pto_to_tensor_data(self._tensors), [])


def compile_on_host(
    kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], then: Callable[[HostProgram], None]
) -> None:
    """Compile one call for `chip.current()`, as far as its device code. This spoils the kernel and the process."""
    kernel._runtime_options = {**kernel._runtime_options, "run_mode": pypto.RunMode.SIM.value}
    kernel._host_options = {**(kernel._host_options or {}), "compile_stage": pypto.CompStage.CODEGEN_INSTRUCTION}
    kernel._verify_options = {"enable_pass_verify": False}
    run = kernel._run_with_cpu
    kernel._convert_tensors_with_metadata = _as_on_a_chip
    kernel._validate_exact_torch_tensors = lambda _: None  # which imports torch.distributed anew in each worker
    _configure_model()
    # By default PyPTO starts 128 threads for each loop body, all at once, and crashes if the system refuses one.
    pypto.set_global_config("codegen.parallel_compile", 1)

    def after_compiling(tensors: list[Any], _: list[Any]) -> None:
        del os.environ["ASCEND_HOME_PATH"]  # or the cost model would look for CANN's simulator too
        then(HostProgram(run, tensors))

    kernel._run_with_cpu = after_compiling
    # PyPTO writes the device source only if it believes in CANN and pto-isa's headers. At this stage it reads neither.
    Path("cann/include/pto").mkdir(parents=True)
    os.environ["ASCEND_HOME_PATH"] = os.environ["PTO_TILE_LIB_CODE_PATH"] = "cann"
    os.environ.pop("ACCURACY_LEVEL", None)  # with which PyPTO would launch on CANN's own simulator
    _vendor_call(kernel, *args, **kwargs)


def _as_on_a_chip(tensors: list[Any], annotations: list[Any]) -> list[Any]:
    """PyPTO's SIM mode takes every tensor for ND, whatever its annotation says, and so would generate other code."""
    converted = entry.JitCallableWrapper._convert_tensors_with_metadata(tensors, annotations)
    for index, (tensor, annotation, plain) in enumerate(zip(tensors, annotations, converted, strict=True)):
        if is_nz(annotation):
            dynamic = [axis for axis, size in enumerate(plain._base.GetShape()) if size == -1]
            converted[index] = pypto.from_torch(
                tensor, annotation.name, dynamic_axis=dynamic, tensor_format=annotation.format, dtype=plain.dtype
            )
    return converted


def is_nz(annotation: Any) -> bool:
    """Whether the tensor lies in the chip's blocked format."""
    return annotation.format == pypto.TileOpFormat.TILEOP_NZ


def _configure_model(**changes: int) -> None:
    """The cost model takes its cores from a file that PyPTO read on import. Have it read an edited copy."""
    settings = json.loads((library_folder() / "configs/tile_fwk_config.json").read_text())
    simulation, schedulers = settings["global"]["simulation"], chip.current().cube_cores // 4
    simulation["args"].append(f"Model.aicpuMachineNumber={schedulers}")  # each runs 4 cube and 8 vector cores
    simulation.update(draw_function_graph=False, **changes)
    Path("settings.json").write_text(json.dumps(settings))
    os.environ["TILEFWK_CONFIG_PATH"] = os.path.abspath("settings.json")
    interface = ctypes.CDLL(str(library_folder() / "libtile_fwk_interface.so"))
    instance = interface["_ZN3npu8tile_fwk13ConfigManager8InstanceEv"]
    instance.restype = ctypes.c_void_p
    interface["_ZN3npu8tile_fwk13ConfigManager10InitializeEv"](ctypes.c_void_p(instance()))


def on_element_read(listener: Callable[[str], None]) -> None:
    """From now on, tell `listener` the tensor's name whenever a compile records `argument[i]` as a scalar."""
    read = pypto.pypto_impl.GetTensorData

    def noting(tensor: Any, index: Any) -> Any:
        scalar = read(tensor, index)
        if "GetInputData" in getattr(scalar, "Dump", scalar.__str__)():  # the cores themselves read any other tensor
            listener(tensor.GetName())
        return scalar

    pypto.pypto_impl.GetTensorData = noting


def module_key(kernel: Kernel, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The first level of PyPTO's cache key: what it makes of the kernel, and of each argument that is no tensor."""
    key = kernel._get_compilation_cache_key(options) if getattr(kernel, "_use_cache", True) else None
    return (key[:-1], dict(key[-1] or ())) if key else (object(), dict.fromkeys(options))


def is_nested_function(value: Any) -> bool:
    """Whether `value` is what @pypto.frontend.function returns."""
    return isinstance(value, entry.NestedFunctionMarker)


def captured_names(kernel: Kernel) -> dict[str, Any]:
    """The decorating frame's variables as they were at decoration. The front end prefers them to today's."""
    return kernel._captured_locals or {}


def declares_dtype(annotation: Any) -> bool:
    """Whether a tensor annotation names a dtype. One that does not still reports fp32."""
    return getattr(annotation, versions.require_tried().dtype_attribute) is not None


def check_annotations_if_asked(kernel: Kernel, tensors: list[Any], annotations: list[Any]) -> None:
    """PyPTO's own check, with its own errors, which some releases always make and `runtime_debug_mode` 3 turns on."""
    is_asked = (kernel._debug_options or {}).get("runtime_debug_mode") == 3
    if is_asked or versions.require_tried().always_checks_annotations:
        kernel._check_input_defs_match_tensors(tensors, annotations)


def call_unintercepted(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """PyPTO's own call, with the kernel's own options."""
    _vendor_call(kernel, *args, **kwargs)


def asks_for_sim(kernel: Kernel) -> bool:
    return kernel._runtime_options["run_mode"] == pypto.RunMode.SIM.value


def as_annotation(tensor: Any) -> Any:
    """A tensor that was declared for `with pypto.function`, as a jit kernel would annotate it."""
    shape = [pypto.DYNAMIC if size == -1 else size for size in tensor._base.GetShape()]
    return pypto.Tensor(shape, tensor.dtype, format=tensor.format)
