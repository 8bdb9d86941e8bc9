name: cpu
source: Fitted to NumPy's kernels on this CPU.
preset: cpu
memory: 25273532416
flops:
  fp32: 106.8 GFLOP/s
  fp64: 8.822 GFLOP/s
memory_bandwidth: 37.78 GB/s
tuning:
  kernel_s: 8.38e-07
  matmul_efficiency: 0.869
  matmul_depth: 3.53
  attention_efficiency: 0.0571
  attention_backward: 0.999
  attention_softmax: 19.6
  attention_edge: 11.3
  memory_efficiency: 0.878
  reduction_efficiency: 0.0134
  strided_bytes: 5.79
  cache_speedup: 2.69
checked:
  against: the 59 kernel timings that it was fitted to, and no whole step
  time_error: 0.6091
