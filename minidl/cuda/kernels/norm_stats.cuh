// norm_stats of minidl/ops/norm.py, for one channel.

struct ChannelStats {
    float mean, var, rstd, scale, shift;

    __device__ ChannelStats(float mean, float var, float gamma, float beta, float eps) : mean(mean), var(var) {
        rstd = rsqrtf(var + eps);
        scale = gamma * rstd;
        shift = beta - mean * scale;
    }
};

// The batch's own statistics. `moments` is [2, channels]: sums and sums of squares, over 1 / inverse_count values.
__device__ inline ChannelStats batch_stats(const double* moments, int channels, int c, double inverse_count,
                                           float gamma, float beta, float eps) {
    // In doubles, because the variance is a difference of two numbers that may be much larger.
    const double mean = moments[c] * inverse_count;
    const double var = max(moments[channels + c] * inverse_count - mean * mean, 0.0);
    return ChannelStats(mean, var, gamma, beta, eps);
}

// Writes channel c of `stats`, which is [4, channels]: the rows of a NormStats.
__device__ inline void store_stats(const ChannelStats& own, float* stats, int channels, int c) {
    stats[c] = own.mean;
    stats[channels + c] = own.rstd;
    stats[2 * channels + c] = own.scale;
    stats[3 * channels + c] = own.shift;
}

// Moves the running statistics, if there are any, toward those of a batch with `count` values in each channel.
__device__ inline void update_running(const ChannelStats& batch, float* mean, float* var, int c, int count,
                                      float momentum) {
    if (!mean) return;
    const float unbiased_var = batch.var * count / max(count - 1, 1);
    mean[c] += momentum * (batch.mean - mean[c]);
    var[c] += momentum * (unbiased_var - var[c]);
}
