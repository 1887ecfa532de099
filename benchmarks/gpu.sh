#!/usr/bin/env bash
# Everything that needs a GPU, from a checkout, with no install. The time limits are needed, because a wrong barrier
# hangs. They allow for compiling and autotuning with an empty cache, on 16 cores.
#
#     benchmarks/gpu.sh                  tests, sanitizer, speed, speed_mma and pipeline
#     benchmarks/gpu.sh tests speed      only those stages
#     REHEARSE=20 benchmarks/gpu.sh      on an emulator: each command gets 20 s, and passes unless it fails by then
#
# These take minutes each, so they run only when named: ablation, compile, untuned, precision, and accuracy and bccd,
# which need MINIDL_DATA.
set -o pipefail
cd "$(dirname "$0")/.." || exit
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 MINIDL_REQUIRE_GPU=1
python=${PYTHON:-python3}
workers=12
sanitize=(compute-sanitizer --error-exitcode 1)
if [ -n "$REHEARSE" ]; then
    workers=1
    sanitize=()  # it needs a real driver
fi

# within SECONDS COMMAND...
within() {
    local seconds=$1
    shift
    timeout "${REHEARSE:-$seconds}" "$@"
    local status=$?
    if [ -n "$REHEARSE" ] && [ $status = 124 ]; then
        echo "(still running when its time was up)"
        return 0
    fi
    return $status
}

stage_tests() { within 180 "$python" -m pytest -q -m gpu -n $workers --tb=short; }
stage_sanitizer() {
    within 75 "${sanitize[@]}" "$python" -m pytest -q -m gpu -x \
        tests/minidl/cuda/test_cuda_kernels.py tests/minidl/cuda/test_lean_step.py tests/detection/inference/test_nms.py \
        -k "not large and not float32 and not float64"
}
stage_speed() { within 300 "$python" benchmarks/compare.py --device cuda --turns 3; }
stage_speed_mma() { MINIDL_CONV=mma within 200 "$python" benchmarks/compare.py --device cuda --turns 3 --only train; }
stage_pipeline() { within 90 "$python" benchmarks/pipeline.py --device cuda; }

stage_ablation() {
    local job
    for job in "yolov3-tiny train 64" "yolov3 train 32" "yolov1 train 64" "yolov3-tiny infer 1" "yolov3 infer 1"; do
        # shellcheck disable=SC2086  # a job is three arguments
        within 110 "$python" benchmarks/ablation.py $job --kernels || return
    done
}
stage_compile() { within 470 "$python" benchmarks/compare.py --device cuda --turns 3 --compile; }
stage_untuned() { within 300 "$python" benchmarks/compare.py --device cuda --turns 3 --untuned; }
stage_precision() { within 120 "$python" benchmarks/precision.py; }
stage_bccd() { within 470 "$python" benchmarks/precision.py --data "$MINIDL_DATA/bccd/BCCD"; }
stage_accuracy() {
    within 240 "$python" examples/train_yolov1.py --device cuda | tail -n 1 &&
        within 230 "$python" benchmarks/tutorial.py "$MINIDL_DATA/voc100" --device cuda
}

[ $# -gt 0 ] || set -- tests sanitizer speed speed_mma pipeline
failed=
for stage in "$@"; do
    echo "== $stage"
    "stage_$stage" || failed="$failed $stage"
done
[ -z "$failed" ] || { echo "failed:$failed"; exit 1; }
