// The formulas of minidl/ops/activation.py, each with its derivative. The compiler drops whichever is not used.
// Defined by the host: ACTIVATION, which is one of these names, and SLOPE.

struct Activated {
    float value;
    float derivative;
};

__device__ inline float sigmoid_of(float z) { return 1 / (1 + __expf(-z)); }

__device__ inline Activated linear(float z) { return {z, 1}; }

__device__ inline Activated leaky(float z) { return {z > 0 ? z : float(SLOPE) * z, z > 0 ? 1 : float(SLOPE)}; }

__device__ inline Activated relu(float z) { return {z < 0 ? 0 : z, z > 0 ? 1.0f : 0.0f}; }

__device__ inline Activated relu6(float z) {
    const float at_most_six = z > 6 ? 6 : z;
    return {z < 0 ? 0 : at_most_six, z > 0 && z < 6 ? 1.0f : 0.0f};
}

__device__ inline Activated logistic(float z) { return {sigmoid_of(z), sigmoid_of(z) * sigmoid_of(-z)}; }

__device__ inline Activated swish(float z) { return {z * sigmoid_of(z), sigmoid_of(z) * (1 + z * sigmoid_of(-z))}; }

__device__ inline Activated mish(float z) {
    const float e = __expf(fminf(z, 20));
    const float n = e * (e + 2);
    const float gate = n / (n + 2);  // tanh(log(1 + e^z)), with one exponential
    return {z * gate, gate + z * (1 - gate * gate) * sigmoid_of(z)};
}
