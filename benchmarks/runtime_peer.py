"""Times an inference runtime on our own ONNX export, the way ours.py times minidl. Prints one JSON line.

    python benchmarks/runtime_peer.py RUNTIME FILE BATCH

The export has batch norm folded in, and decodes the boxes. It takes floats and has no NMS, which favours the peer.
Every runtime computes in float32, as we do: by default OpenVINO would use bfloat16 on a CPU that has it.
"""

import argparse
import json
import os
import sys

import numpy as np

import turns

THREADS = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))


def opencv(file, images):
    import cv2

    cv2.setNumThreads(THREADS)
    network = cv2.dnn.readNetFromONNX(file)

    def job():
        network.setInput(images)
        return network.forward(["boxes", "scores"])

    return job


def onnxruntime(file, images):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"images": images})


def openvino(file, images):
    sys.modules["openvino_telemetry"] = None  # it then reports nothing to its makers
    import openvino

    core = openvino.Core()
    model = core.read_model(file)
    model.reshape(list(images.shape))
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(images, share_inputs=True, share_outputs=True)


RUNTIMES = {"OpenCV": opencv, "onnxruntime": onnxruntime, "OpenVINO": openvino}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("file")
    turns.add_arguments(parser)
    args = parser.parse_args()

    import onnx

    sides = [axis.dim_value for axis in onnx.load(args.file).graph.input[0].type.tensor_type.shape.dim[1:]]
    images = np.random.default_rng(0).random((args.batch, *sides), np.float32)
    _, result = turns.measure(lambda: RUNTIMES[args.runtime](args.file, images), lambda: None, args.paced)
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
