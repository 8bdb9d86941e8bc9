source: >-
  Rates, bandwidth, link and multiprocessors, at second hand: alibaba/InferSim. Assumed: the
  capacity that PyTorch sees, cache, fp32, fp64, power, eight 400 Gb/s ports, latencies, and that so
  few tensor cores never reach the power limit.
memory: 95 GiB
memory_bandwidth: 4096 GB/s
cache: 60 MiB
flops:
  fp8: 296 TFLOP/s
  bf16: 148 TFLOP/s
  fp16: 148 TFLOP/s
  fp32: 44 TFLOP/s
  fp64: 1 TFLOP/s
power: 500 W
multiprocessors: 78
compute_capability: 9.0
workspace: 32 MiB
devices_per_node: 8
link: {bandwidth: 450 GB/s, latency: 4 us}
network: {bandwidth: 3200 Gb/s, latency: 10 us}
transformer_engine: true
tuning: {matmul_efficiency: 0.95, sustained_clock: 1, fp8_efficiency: 1}
