"""Writes a network and its decoding as an ONNX model. docs/export.md describes its inputs and outputs."""

import json
from pathlib import Path

from onnx import TensorProto, ValueInfoProto, helper

from detection.errors import InputError
from detection.formats.onnx_graph import Graph
from detection.formats.onnx_heads import add_decoder
from detection.formats.onnx_layers import add_layer
from detection.formats.onnx_nms import Thresholds, add_nms
from detection.models.architecture import IMAGE
from detection.models.network import Network

OPSET = 17
IR_VERSION = 8
MAX_BYTES = 2**31  # protobuf's limit


def add_network(graph: Graph, network: Network) -> list[str]:
    """The output maps, for the input "images"."""
    architecture = network.architecture
    maps = {IMAGE: "images"}
    for index, (layer, module) in enumerate(zip(architecture.layers, network.folded().layers, strict=True)):
        inputs = [maps[source] for source in architecture.inputs_of(index)]
        maps[index] = add_layer(graph, layer, module, inputs, architecture.input_shapes(index))
    return [maps[index] for index in architecture.outputs]


def add_outputs(graph: Graph, network: Network, thresholds: Thresholds | None) -> list[ValueInfoProto]:
    """The model's outputs: every box with its scores or, given thresholds, what NMS keeps of them."""
    head = network.head
    size = network.architecture.size
    decoded = add_decoder(graph, head, add_network(graph, network), size)
    half = graph("Mul", decoded.sizes, 0.5)
    boxes = graph("Concat", graph("Sub", decoded.centres, half), graph("Add", decoded.centres, half), axis=2)

    def output(x: str, name: str, shape: list[int | str], dtype: int = TensorProto.FLOAT) -> ValueInfoProto:
        graph.name(x, name)
        return helper.make_tensor_value_info(name, dtype, shape)

    if thresholds is None:
        maps = zip(head.grids(size), head.boxes_per_cell, strict=True)
        count = sum(columns * rows * boxes_per_cell for (columns, rows), boxes_per_cell in maps)
        return [
            output(boxes, "boxes", ["batch", count, 4]),
            output(decoded.scores, "scores", ["batch", count, len(network.names)]),
        ]
    kept = add_nms(
        graph, boxes, decoded.scores, thresholds, network.architecture.nms_beta, network.architecture.box_voting
    )
    return [
        output(kept.boxes, "boxes", ["detections", 4]),
        output(kept.scores, "scores", ["detections"]),
        output(kept.labels, "labels", ["detections"], TensorProto.INT64),
        output(kept.image_indices, "image_indices", ["detections"], TensorProto.INT64),
    ]


def write_onnx(network: Network, file: Path, thresholds: Thresholds | None = None) -> None:
    architecture = network.architecture
    if 4 * sum(architecture.num_values()) >= MAX_BYTES:
        raise InputError("this model's weights pass the 2 GB that one ONNX file can hold")
    graph = Graph()
    try:
        outputs = add_outputs(graph, network, thresholds)
    except NotImplementedError as error:
        raise InputError(f"minidl can't write {error} as ONNX") from error
    width, height = architecture.size
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, height, width])
    model = helper.make_model(
        helper.make_graph(graph.nodes, "detector", [images], outputs, graph.constants),
        producer_name="minidl",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    metadata = {"names": json.dumps(network.names, ensure_ascii=False), "resize": architecture.resize}
    if architecture.nms_beta is not None:
        metadata["nms_beta"] = str(architecture.nms_beta)
    if architecture.box_voting:
        metadata["box_voting"] = "1"
    helper.set_model_props(model, metadata)
    file.write_bytes(model.SerializeToString())
