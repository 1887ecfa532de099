// Squareplus and its gradient, one thread for each value. Defined by the host: T, which is float or double.

extern "C" __global__ void squareplus(const T* x, T* out, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = (x[i] + sqrt(x[i] * x[i] + 4)) / 2;
}

extern "C" __global__ void squareplus_grad(const T* x, const T* grad, T* out, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = grad[i] * (1 + x[i] / sqrt(x[i] * x[i] + 4)) / 2;
}
