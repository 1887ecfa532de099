"""A network as a table, with a row for each layer."""

from collections.abc import Sequence
from typing import NamedTuple

from detection.models.architecture import Architecture, size_text
from minidl import nn


class Row(NamedTuple):
    layer: int  # the number that `freeze` goes by
    kind: str
    details: str
    inputs: list[int]
    height: int  # of its output
    width: int
    channels: int
    parameters: int
    flops: int


def rows(architecture: Architecture, modules: Sequence[nn.Module]) -> list[Row]:
    found = []
    for index, (layer, module) in enumerate(zip(architecture.layers, modules, strict=True)):
        height, width, channels = architecture.shapes[index]
        row = Row(
            layer=index,
            kind=type(layer).__name__,
            details=layer.details,
            inputs=architecture.inputs_of(index),
            height=height,
            width=width,
            channels=channels,
            parameters=sum(parameter.data.size for parameter in module.parameters()),
            flops=layer.flops(*architecture.input_shapes(index)),
        )
        found.append(row)
    return found


def cells_of(row: Row) -> list[str]:
    notes = [row.details] if row.details else []
    if row.inputs != [row.layer - 1]:
        notes.insert(0, f"from {', '.join(map(str, row.inputs))}")
    shape = f"{row.height} x {row.width} x {row.channels}"
    return [str(row.layer), row.kind, "; ".join(notes), shape, f"{row.parameters:,}", f"{row.flops:,}"]


def summary(architecture: Architecture, modules: Sequence[nn.Module]) -> str:
    """The table, and a last line with its totals."""
    listed = rows(architecture, modules)
    table = [["layer", "kind", "", "output (H x W x C)", "parameters", "FLOPs"], *map(cells_of, listed)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    alignments = "><<>>>"
    lines = [
        "  ".join(
            f"{cell:{alignment}{width}}" for cell, alignment, width in zip(cells, alignments, widths, strict=True)
        )
        for cells in table
    ]
    parameters = sum(row.parameters for row in listed)
    gigaflops = sum(row.flops for row in listed) / 1e9
    lines.append(
        f"{parameters:,} parameters, {len(architecture.names)} classes; "
        f"{gigaflops:,.3f} GFLOPs for an image of {size_text(architecture.size)} ({architecture.resize})"
    )
    return "\n".join(lines)
