source: >-
  Rates, memory and links: the datasheet, by way of stas00/ml-engineering, whose best measured
  product, 668 TFLOP/s, sets the efficiency. Cache and multiprocessors: ROCm's table for the MI325X,
  the same chip. Assumed: fp64 as fast as fp32, eight 400 Gb/s ports, and latencies.
memory: 192 GiB
memory_bandwidth: 5300 GB/s
cache: 256 MiB
flops:
  fp8: 2610 TFLOP/s
  bf16: 1307 TFLOP/s
  fp16: 1307 TFLOP/s
  fp32: 163.4 TFLOP/s
  fp64: 163.4 TFLOP/s
power: 750 W
multiprocessors: 304
devices_per_node: 8
link: {bandwidth: 64 GB/s, latency: 6 us}
network: {bandwidth: 3200 Gb/s, latency: 10 us}
fabric: 448 GB/s
transformer_engine: true
tuning: {matmul_efficiency: 0.51, flash_efficiency: 0.51}
