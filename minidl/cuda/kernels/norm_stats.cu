// norm_stats of minidl/ops/norm.py as one launch, where array code would take twenty. One thread for each channel.
// With `moments`, the statistics are the batch's, and the running ones move toward them. With null, those are used.

#include "common.cuh"
#include "norm_stats.cuh"

extern "C" __global__ void norm_stats(const float* gamma, const float* beta, float* running_mean, float* running_var,
                                      const double* moments, float* stats, int count, double inverse_count,
                                      float momentum, float eps, int channels) {
    const int c = thread_index();
    if (c >= channels) return;
    if (moments) {
        const ChannelStats batch = batch_stats(moments, channels, c, inverse_count, gamma[c], beta[c], eps);
        store_stats(batch, stats, channels, c);
        update_running(batch, running_mean, running_var, c, count, momentum);
    } else {
        store_stats(ChannelStats(running_mean[c], running_var[c], gamma[c], beta[c], eps), stats, channels, c);
    }
}
