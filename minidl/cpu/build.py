"""`python -m minidl.cpu.build MODULE...` compiles modules of kernels, and prints a line of JSON for each.

That has its kernels' parameters, and an object file. A kernel becomes the C function
`int name(int64 task, float *scratch, void *arguments)`, whose other arguments are 64-bit words in a row.
"""

import base64
import importlib
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any, get_args

from llvmlite import binding
from numba import types

from minidl.cpu.kernels import simd

# Numba's functions take two more pointers, for a result and an exception, and return a status.
C_FUNCTION = """
declare i32 @"{inner}"(ptr, ptr, i64, ptr, ptr)
define i32 @{name}(i64 %task, ptr %scratch, ptr %arguments) {{
  %result = alloca ptr
  %exception = alloca ptr
  %status = call i32 @"{inner}"(ptr %result, ptr %exception, i64 %task, ptr %scratch, ptr %arguments)
  ret i32 %status
}}
"""


def numba_type(annotation: Any) -> Any:
    if annotation in (int, bool):
        return types.int64
    if annotation is float:
        return types.float64
    if get_args(annotation):
        return types.CPointer(getattr(types, get_args(annotation)[1]))
    fields = inspect.get_annotations(annotation, eval_str=True).values()
    return types.BaseTuple.from_types([numba_type(field) for field in fields], annotation)


def describe(annotation: Any) -> Any:
    """For the launcher: "int", "float", a pointer's dtype, or a record's name with its fields' descriptions."""
    if annotation in (int, bool):
        return "int"
    if annotation is float:
        return "float"
    if get_args(annotation):
        return get_args(annotation)[1]
    fields = [describe(field) for field in inspect.get_annotations(annotation, eval_str=True).values()]
    return {"record": annotation.__name__, "fields": fields, "only_ints": all(field == "int" for field in fields)}


def parameters_of(kernel: Callable[..., None]) -> list[Any]:
    """The annotations of the parameters: the task, the scratch, and then those that the launcher is given."""
    return [parameter.annotation for parameter in inspect.signature(kernel).parameters.values()]


def to_llvm(kernel: Callable[..., None]) -> Any:
    """An LLVM module with the kernel as a C function of the same name."""
    compiled = simd.inline(kernel)

    @simd.inline
    def unpack(task: int, scratch: Any, arguments: Any) -> None:
        compiled(task, scratch, *arguments[0])

    task, scratch, *others = map(numba_type, parameters_of(kernel))
    signature = (task, scratch, types.CPointer(types.Tuple(others)))
    unpack.compile(signature)
    module = binding.parse_assembly(unpack.inspect_llvm(signature))
    inner = unpack.overloads[signature].fndesc.llvm_func_name
    module.link_in(binding.parse_assembly(C_FUNCTION.format(name=kernel.__name__, inner=inner)))
    for function in module.functions:
        if not function.is_declaration and function.name != kernel.__name__:
            function.linkage = "internal"  # so that it is dropped once it has been inlined
    return module


def compile_module(module_name: str) -> dict[str, Any]:
    """The "parameters" of each kernel, and the machine "code" of them all."""
    module = importlib.import_module(module_name)
    kernels = [kernel for kernel in simd.KERNELS if kernel.__module__ == module.__name__]
    linked, *others = map(to_llvm, kernels)
    for other in others:
        linked.link_in(other)

    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(simd.OPTIONS.cpu, simd.OPTIONS.features, opt=3, jit=True)
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(linked, passes)

    parameters = {kernel.__name__: [describe(kind) for kind in parameters_of(kernel)[2:]] for kernel in kernels}
    return {"parameters": parameters, "code": base64.b64encode(machine.emit_object(linked)).decode()}


if __name__ == "__main__":
    binding.set_option("minidl", "-unroll-runtime=false")  # it spills registers, and our loops are often short
    for name in sys.argv[1:]:
        print(json.dumps(compile_module(name)))
