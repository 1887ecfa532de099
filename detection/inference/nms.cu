// Greedy non-maximum suppression on a table of candidates that is sorted best first.
// Defined by the host: T, the type of the table's numbers.

#include "common.cuh"

struct Candidate {
    T x1, y1, x2, y2;
    T score;
    T label;  // becomes -1 - winner, when the candidate in row `winner` suppresses this one
};

__device__ bool suppresses(const Candidate& best, const Candidate& other, T threshold, double beta);

// ---- The plain version: one thread for each box.
// The host launches it for best = 0, 1, 2 and so on, as greedy_nms in nms.py loops.
extern "C" __global__ void suppress_by(T* table, int count, int best, T threshold, double beta) {
    Candidate* candidates = (Candidate*)table;
    const int other = thread_index();
    if (other <= best || other >= count) return;
    if (candidates[best].label < 0) return;
    if (suppresses(candidates[best], candidates[other], threshold, beta)) candidates[other].label = -1 - best;
}

// ---- The fast version: one launch for a whole batch, with one block for each image.
// The host's loop moves into the kernel, and a barrier takes the place of the end of each launch.
// `tables` is (images, rows, 6), of which each image has counts[image] rows filled, or all if that is more.
extern "C" __global__ void nms(T* tables, const int* counts, int rows, const T* iou_threshold, double beta) {
    Candidate* candidates = (Candidate*)tables + blockIdx.x * rows;
    const int count = min(counts[blockIdx.x], rows);
    const T threshold = *iou_threshold;  // in memory, so that a captured graph can be replayed with another
    for (int best = 0; best < count; best++) {
        // Every thread sees the same here, since only later candidates are still being written.
        if (candidates[best].label < 0) continue;
        for (int other = best + 1 + threadIdx.x; other < count; other += blockDim.x)
            if (suppresses(candidates[best], candidates[other], threshold, beta)) candidates[other].label = -1 - best;
        __syncthreads();
    }
}

// ---- Overlap

// Rounded on its own, as in NumPy. Fused with the sum that follows, it would move some IoUs across the threshold.
__device__ float multiply(float a, float b) { return __fmul_rn(a, b); }
__device__ double multiply(double a, double b) { return __dmul_rn(a, b); }

__device__ T area(const Candidate& box) { return multiply(box.x2 - box.x1, box.y2 - box.y1); }

__device__ T iou(const Candidate& a, const Candidate& b) {
    const T width = max(min(a.x2, b.x2) - max(a.x1, b.x1), T(0));
    const T height = max(min(a.y2, b.y2) - max(a.y1, b.y1), T(0));
    const T intersection = multiply(width, height);
    const T union_area = area(a) + area(b) - intersection;
    return intersection / (union_area > 0 ? union_area : 1);
}

// DIoU's penalty: (distance between the centres^2 / diagonal of the enclosing box^2) ^ beta.
__device__ double distance_penalty(const Candidate& a, const Candidate& b, double beta) {
    const double dx = (double(a.x1) + a.x2) / 2 - (double(b.x1) + b.x2) / 2;
    const double dy = (double(a.y1) + a.y2) / 2 - (double(b.y1) + b.y2) / 2;
    const double width = double(max(a.x2, b.x2)) - min(a.x1, b.x1);
    const double height = double(max(a.y2, b.y2)) - min(a.y1, b.y1);
    return pow((dx * dx + dy * dy) / (width * width + height * height), beta);
}

// A negative beta means plain IoU.
__device__ bool suppresses(const Candidate& best, const Candidate& other, T threshold, double beta) {
    if (other.label != best.label) return false;
    const T overlap = iou(best, other);
    return overlap > threshold && (beta < 0 || overlap - distance_penalty(best, other, beta) > threshold);
}
