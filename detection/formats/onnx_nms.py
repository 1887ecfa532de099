"""Non-maximum suppression as ONNX nodes."""

from typing import NamedTuple

from onnx import TensorProto, helper

from detection.formats.onnx_graph import Graph

NO_LIMIT = 2**31 - 1
TINY = 1e-12  # in place of a divisor of 0


class Thresholds(NamedTuple):
    score: float
    iou: float


class Candidates(NamedTuple):
    """A list of detections from the whole batch. The fields are the names of the model's outputs."""

    boxes: str  # (count, 4): corners
    scores: str  # (count,)
    labels: str  # (count,)
    image_indices: str  # (count,)

    def take(self, graph: Graph, indices: str) -> "Candidates":
        return Candidates(*(graph("Gather", column, indices, axis=0) for column in self))


def add_nms(
    graph: Graph, boxes: str, scores: str, thresholds: Thresholds, beta: float | None, voting: bool
) -> Candidates:
    """The detections, best first, of boxes as (batch, count, 4) and scores as (batch, count, classes)."""
    by_class = graph("Transpose", scores, perm=[0, 2, 1])

    def all_candidates() -> Candidates:
        above = graph("NonZero", graph("Greater", by_class, float(thresholds.score)))
        return best_first(graph, boxes, by_class, graph("Transpose", above, perm=[1, 0]))

    if beta is None:
        chosen = graph(
            "NonMaxSuppression", boxes, by_class, [NO_LIMIT], [float(thresholds.iou)], [float(thresholds.score)]
        )
        kept = best_first(graph, boxes, by_class, chosen)
    else:  # ONNX's operator knows only plain IoU
        candidates = all_candidates()
        kept = candidates.take(graph, distance_nms(graph, candidates, thresholds.iou, beta))
    if voting:
        return kept._replace(boxes=voted_boxes(graph, kept, all_candidates(), thresholds.iou, beta))
    return kept


def voted_boxes(graph: Graph, kept: Candidates, candidates: Candidates, threshold: float, beta: float | None) -> str:
    """What `voted_boxes` in inference/nms.py gives, (kept, 4). A candidate's winner is the best that suppresses it."""
    in_rows = Candidates(*(graph("Unsqueeze", column, [1]) for column in kept))
    matches = graph("Cast", suppresses(graph, in_rows, candidates, threshold, beta), to=TensorProto.FLOAT)
    is_first = graph("Equal", graph("CumSum", matches, 0), 1.0)  # (kept, candidates)
    weights = graph("Where", is_first, graph("Mul", matches, graph("Mul", candidates.scores, candidates.scores)), 0.0)
    # A box with no area doesn't overlap even itself, so each has a tiny vote besides.
    sums = graph("Add", graph("MatMul", weights, candidates.boxes), graph("Mul", kept.boxes, TINY))
    return graph("Div", sums, graph("Add", graph("ReduceSum", weights, [1]), TINY))


def suppresses(graph: Graph, winners: Candidates, rivals: Candidates, threshold: float, beta: float | None) -> str:
    """Whether each pair is of one class and one image, and overlaps by more than the threshold. They broadcast."""
    same_class = graph("Equal", rivals.labels, winners.labels)
    same_image = graph("Equal", rivals.image_indices, winners.image_indices)
    too_close = graph("Greater", overlap(graph, rivals.boxes, winners.boxes, beta), float(threshold))
    return graph("And", graph("And", same_class, same_image), too_close)


def best_first(graph: Graph, boxes: str, by_class: str, chosen: str) -> Candidates:
    """The candidates that `chosen` names, each by a row of (image, class, box)."""
    listed = Candidates(
        boxes=graph("GatherND", boxes, graph("Gather", chosen, [0, 2], axis=1)),
        scores=graph("GatherND", by_class, chosen),
        labels=graph("Gather", chosen, 1, axis=1),
        image_indices=graph("Gather", chosen, 0, axis=1),
    )
    _, order = graph.several(2, "TopK", listed.scores, graph("Shape", listed.scores))
    return listed.take(graph, order)


def distance_nms(graph: Graph, candidates: Candidates, threshold: float, beta: float) -> str:
    """The indices of the candidates to keep. Each turn of the loop keeps the best that waits, and drops its rivals."""
    body = Graph("loop_")
    best = body("Gather", "waiting", 0)
    winner = candidates.take(body, best)
    others = body.slice("waiting", 1, NO_LIMIT, axis=0)
    rivals = candidates.take(body, others)
    beaten = suppresses(body, winner, rivals, threshold, beta)
    remaining = body("Compress", others, body("Not", beaten), axis=0)
    any_remain = body("Greater", body("Size", remaining), 0)

    port = helper.make_tensor_value_info
    inputs = [
        port("turn", TensorProto.INT64, []),
        port("go_on", TensorProto.BOOL, []),
        port("waiting", TensorProto.INT64, [None]),
    ]
    outputs = [
        port(any_remain, TensorProto.BOOL, []),
        port(remaining, TensorProto.INT64, [None]),
        port(best, TensorProto.INT64, []),
    ]
    turn = helper.make_graph(body.nodes, "nms_turn", inputs, outputs, body.constants)
    count = graph("Size", candidates.scores)
    _, kept = graph.several(2, "Loop", count, graph("Greater", count, 0), graph("Range", 0, count, 1), body=turn)
    return graph("Reshape", kept, [-1])


def overlap(graph: Graph, a: str, b: str, beta: float | None) -> str:
    """For corners that broadcast: IoU, less (distance of the centres^2 / enclosing diagonal^2)^beta if given."""

    def area(low: str, high: str) -> str:
        return graph("ReduceProd", graph("Relu", graph("Sub", high, low)), axes=[-1], keepdims=0)

    def squared_distance(start: str, end: str) -> str:
        return graph("ReduceSumSquare", graph("Sub", end, start), axes=[-1], keepdims=0)

    def centre(low: str, high: str) -> str:
        return graph("Mul", graph("Add", low, high), 0.5)

    low_a, high_a = graph.several(2, "Split", a, axis=-1)
    low_b, high_b = graph.several(2, "Split", b, axis=-1)
    intersection = area(graph("Max", low_a, low_b), graph("Min", high_a, high_b))
    union = graph("Sub", graph("Add", area(low_a, high_a), area(low_b, high_b)), intersection)
    iou = graph("Div", intersection, graph("Max", union, TINY))
    if beta is None:
        return iou
    distance = squared_distance(centre(low_a, high_a), centre(low_b, high_b))
    diagonal = squared_distance(graph("Min", low_a, low_b), graph("Max", high_a, high_b))
    return graph("Sub", iou, graph("Pow", graph("Div", distance, graph("Max", diagonal, TINY)), float(beta)))
