source: >-
  Rates, memory, links and power: the datasheet, by way of stas00/ml-engineering, whose best
  measured product, 1,565 TFLOP/s, sets the efficiency. Assumed: fp4 at twice fp8, fp32, fp64,
  cache, multiprocessors, eight 400 Gb/s ports, and latencies.
memory: 288 GiB
memory_bandwidth: 8000 GB/s
cache: 256 MiB
flops:
  fp4: 10000 TFLOP/s
  fp8: 5000 TFLOP/s
  bf16: 2500 TFLOP/s
  fp16: 2500 TFLOP/s
  fp32: 157 TFLOP/s
  fp64: 79 TFLOP/s
power: 1400 W
multiprocessors: 256
devices_per_node: 8
link: {bandwidth: 76.5 GB/s, latency: 6 us}
network: {bandwidth: 3200 Gb/s, latency: 10 us}
fabric: 535.5 GB/s
transformer_engine: true
tuning: {matmul_efficiency: 0.63, flash_efficiency: 0.51}
