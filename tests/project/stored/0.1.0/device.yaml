name: device
source: Fitted to the timings in timings.csv.
preset: h100-sxm
tuning:
  kernel_s: 3.83e-06
  matmul_efficiency: 0.832
  matmul_depth: 150.0
  wave_loss: 0.0461
  unaligned_load: 0.171
  attention_efficiency: 1.0
  attention_backward: 0.782
  attention_softmax: 59.7
  attention_edge: 735.0
  memory_efficiency: 0.915
  optimizer_bytes: 3.92
  cache_speedup: 1.7
  launch_s: 6.11e-06
checked:
  against: the 64 kernel timings that it was fitted to, and no whole step
  time_error: 0.091
