"""Teaches Numba two things that it lacks: a vector of LANES floats, and arithmetic on pointers.

Each operation here is an instruction of LLVM, which cuts the vector into the registers of the CPU at hand. So one
kernel serves AVX-512, AVX2 and NEON. The kernels can be read without this file: the docstrings say all that they need.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from minidl.cpu.records import CACHE_LINE
from minidl.cpu.targets import Options

OPTIONS = Options.being_compiled()  # constants, as a #define is to a CUDA kernel
LANES = OPTIONS.lanes
ROWS = OPTIONS.rows


Vector: TypeAlias = Any  # LANES float32 values. A number beside one stands for that number in every lane
Vectors: TypeAlias = Any  # a few of them, from `vectors`
Pointer: TypeAlias = Any  # p[i] is a float, and p + i points at it

ALIGNMENT = 4 * min(LANES, CACHE_LINE)  # bytes
FLOAT = ir.FloatType()
INT32 = ir.IntType(32)
FLOAT_LANES = ir.VectorType(FLOAT, LANES)
INT_LANES = ir.VectorType(INT32, LANES)
BOOL_LANES = ir.VectorType(ir.IntType(1), LANES)

# Makes a function of what follows. That gets its arguments' types, and returns a signature and the code's generator.
intrinsic: Any = extending.intrinsic

KERNELS: list[Any] = []
NUMBA_OPTIONS: dict[str, Any] = {
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",  # no test for division by zero
    "_nrt": False,  # no reference counts
}


def inline(function: Callable[..., Any]) -> Any:
    """Compiles a function into each of its callers, so that its vectors stay in registers."""
    return njit(function, forceinline=True, **NUMBA_OPTIONS)


@intrinsic
def never_inline(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add("noinline")

    return types.void(), emit


def subroutine(function: Callable[..., None]) -> Any:
    """Compiles a function on its own, so that its loops need not share the registers with those of its callers."""
    body = inline(function)

    def call(*arguments: Any) -> None:
        never_inline()
        body(*arguments)

    return njit(call, forceinline=False, **NUMBA_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """Marks a function that the launcher may call. Its annotations say what the arguments must be."""
    KERNELS.append(function)
    return function


class VectorType(types.Type):
    pass


class MaskType(types.Type):
    """What comparing vectors gives: a boolean for each lane."""


vector_type = VectorType("vector")
mask_type = MaskType("mask")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOAT_LANES))
register_model(MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, BOOL_LANES))


def in_every_lane(builder: Any, value: Any) -> Any:
    lanes = ir.VectorType(value.type, LANES)
    in_first_lane = builder.insert_element(lanes(None), value, INT32(0))
    return builder.shuffle_vector(in_first_lane, lanes(None), INT_LANES(None))


def as_vectors(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """The arguments, with each number repeated into a vector."""
    converted = []
    for value, kind in zip(arguments, signature.args, strict=True):
        if isinstance(kind, types.Number):
            value = in_every_lane(builder, context.cast(builder, value, kind, types.float32))
        converted.append(value)
    return converted


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def define_operator(function: Any, result: Any, instruction: Callable[..., Any]) -> None:
    """Makes `function` work on two vectors, or on a vector and a number."""

    def typer(a: Any, b: Any) -> Any:
        return result if vector_type in (a, b) else None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return instruction(builder, *as_vectors(context, builder, signature, arguments))

    type_callable(function)(lambda context: typer)
    for operands in [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]:
        lower_builtin(function, *operands)(emit)


FUSE = ("contract",)  # lets a * b + c be one instruction
for add in (operator.add, operator.iadd):
    define_operator(add, vector_type, lambda builder, a, b: builder.fadd(a, b, flags=FUSE))
define_operator(operator.sub, vector_type, lambda builder, a, b: builder.fsub(a, b, flags=FUSE))
define_operator(operator.mul, vector_type, lambda builder, a, b: builder.fmul(a, b, flags=FUSE))
define_operator(operator.truediv, vector_type, lambda builder, a, b: builder.fdiv(a, b))
define_operator(operator.gt, mask_type, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
define_operator(operator.lt, mask_type, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
define_operator(operator.eq, mask_type, lambda builder, a, b: builder.fcmp_ordered("==", a, b))


@type_callable(operator.add)
def type_pointer_sum(context: Any) -> Any:
    return lambda pointer, offset: pointer if isinstance(pointer, types.CPointer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def emit_pointer_sum(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pointer, offset = arguments
    return builder.gep(pointer, [offset])


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """splat(number): a vector with that number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return as_vectors(context, builder, signature, arguments)[0]

    return vector_type(number), emit


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """where(mask, a, b): as np.where."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*as_vectors(context, builder, signature, arguments))

    return vector_type(mask, a, b), emit


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """maximum(a, b): as np.maximum, so NaN wins."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b = as_vectors(context, builder, signature, arguments)
        larger = builder.select(builder.fcmp_ordered(">", b, a), b, a)
        return builder.select(builder.fcmp_unordered("uno", b, b), b, larger)

    return vector_type(a, b), emit


@intrinsic
def sqrt(typing: Any, value: Any) -> Any:
    """sqrt(vector): the root of each lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_llvm(builder, f"llvm.sqrt.v{LANES}f32", FLOAT_LANES, *arguments)

    return vector_type(vector_type), emit


@intrinsic
def power_of_two(typing: Any, exponent: Any) -> Any:
    """power_of_two(vector): 2 ** n for whole n from -126 to 127, by writing n into a float's exponent bits."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        whole = call_llvm(builder, f"llvm.fptosi.sat.v{LANES}i32.v{LANES}f32", INT_LANES, *arguments)
        biased = builder.add(whole, INT_LANES([127] * LANES))
        return builder.bitcast(builder.shl(biased, INT_LANES([23] * LANES)), FLOAT_LANES)

    return vector_type(vector_type), emit


@intrinsic
def sum_lanes(typing: Any, value: Any) -> Any:
    """sum_lanes(vector): one float."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = call_llvm(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", FLOAT, FLOAT(0), *arguments)
        total.fastmath.add("reassoc")  # in pairs, and not one after another
        return total

    return types.float32(vector_type), emit


@intrinsic
def interleave(typing: Any, a: Any, b: Any) -> Any:
    """interleave(a, b): the lanes a[0], b[0], a[1], b[1] and so on, as two vectors."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        order = [source * LANES + lane for lane in range(LANES) for source in (0, 1)]
        halves = [builder.shuffle_vector(*arguments, INT_LANES(half)) for half in (order[:LANES], order[LANES:])]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(vector_type, 2)(vector_type, vector_type), emit


def as_vector_pointer(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, FLOAT_LANES.as_pointer())


def first_lanes(builder: Any, count: Any) -> Any:
    numbers = INT_LANES(list(range(LANES)))
    capped = call_llvm(builder, "llvm.smin.i64", count.type, count, count.type(LANES))
    return builder.icmp_signed("<", numbers, in_every_lane(builder, builder.trunc(capped, INT32)))


@intrinsic
def load(typing: Any, pointer: Any) -> Any:
    """load(pointer): the LANES floats that start there."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(as_vector_pointer(builder, *arguments), align=4)

    return vector_type(pointer), emit


@intrinsic
def store(typing: Any, pointer: Any, value: Any) -> Any:
    """store(pointer, vector): writes LANES floats."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, value = arguments
        builder.store(value, as_vector_pointer(builder, pointer), align=4)

    return types.void(pointer, vector_type), emit


@intrinsic
def masked_load(typing: Any, pointer: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, count = arguments
        operands = as_vector_pointer(builder, pointer), INT32(4), first_lanes(builder, count), FLOAT_LANES(None)
        return call_llvm(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOAT_LANES, *operands)

    return vector_type(pointer, types.intp), emit


@intrinsic
def masked_store(typing: Any, pointer: Any, value: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, value, count = arguments
        operands = value, as_vector_pointer(builder, pointer), INT32(4), first_lanes(builder, count)
        call_llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *operands)

    return types.void(pointer, vector_type, types.intp), emit


@inline
def load_first(pointer: Pointer, count: int) -> Vector:
    """Up to `count` floats, and zeros in the other lanes. It touches no memory past them."""
    if count >= LANES:
        return load(pointer)
    return masked_load(pointer, count)


@inline
def store_first(pointer: Pointer, value: Vector, count: int) -> None:
    """Writes up to `count` lanes."""
    if count >= LANES:
        store(pointer, value)
    else:
        masked_store(pointer, value, count)


@intrinsic
def is_aligned(typing: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.ptrtoint(*arguments, INT32)
        return builder.icmp_unsigned("==", builder.and_(address, INT32(ALIGNMENT - 1)), INT32(0))

    return types.boolean(pointer), emit


@intrinsic
def nontemporal_store(typing: Any, pointer: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, value = arguments
        instruction = builder.store(value, as_vector_pointer(builder, pointer), align=ALIGNMENT)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    return types.void(pointer, vector_type), emit


@inline
def store_result(pointer: Pointer, value: Vector, count: int, past_cache: bool) -> None:
    """`store_first`, for an output. One that is too large to stay in cache is best written `past_cache`.

    An ordinary store first reads the line that it is about to replace, which doubles the traffic.
    """
    if past_cache and count >= LANES and is_aligned(pointer):
        nontemporal_store(pointer, value)
    else:
        store_first(pointer, value, count)


@intrinsic
def copy_line(typing: Any, target: Any, source: Any) -> Any:
    """copy_line(target, source): copies CACHE_LINE floats, whatever LANES is."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.VectorType(FLOAT, CACHE_LINE).as_pointer()
        target, source = (builder.bitcast(pointer, line) for pointer in arguments)
        builder.store(builder.load(source, align=4), target, align=4)

    return types.void(target, source), emit


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    """prefetch(pointer): asks for that line to be brought to the L2 cache. It never faults, wherever it points."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for_reading = INT32(0)
        into_l2 = INT32(2)
        as_data = INT32(1)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments, for_reading, into_l2, as_data)

    return types.void(pointer), emit


@intrinsic
def is_given(typing: Any, pointer: Any) -> Any:
    """is_given(pointer): False where the launcher was given None."""
    return types.boolean(pointer), lambda context, builder, signature, arguments: cgutils.is_not_null(
        builder, *arguments
    )


@intrinsic
def in_register(typing: Any, pointer: Any) -> Any:
    """in_register(pointer): the same pointer. LLVM can't see through this, so it won't work it out anew in a loop."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (pointer,) = arguments
        return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", arguments, side_effect=False)

    return pointer(pointer), emit


def on_the_stack(element: Any) -> Any:
    @intrinsic(prefer_literal=True)
    def allocate(typing: Any, count: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            array = cgutils.alloca_once(builder, ir.ArrayType(context.get_value_type(element), count.literal_value))
            return builder.bitcast(array, context.get_value_type(signature.return_type))

        return types.CPointer(element)(count), emit

    return allocate


# vectors(6) is a local array of six vectors. Where all its indices are known, LLVM keeps it in registers.
vectors = on_the_stack(vector_type)
pointers = on_the_stack(types.CPointer(types.float32))
integers = on_the_stack(types.intp)
