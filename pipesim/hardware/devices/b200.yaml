source: >-
  Rates, bandwidth and link: the datasheet, by way of stas00/ml-engineering. Cache, multiprocessors
  and fp64: public listings of the chip. Capacity: what PyTorch reports in public logs. Assumed: a
  DGX B200 node with eight 400 Gb/s ports, and latencies.
memory: 178.3 GiB
memory_bandwidth: 8000 GB/s
cache: 126 MiB
flops:
  fp4: 9000 TFLOP/s
  fp8: 4500 TFLOP/s
  bf16: 2250 TFLOP/s
  fp16: 2250 TFLOP/s
  fp32: 80 TFLOP/s
  fp64: 40 TFLOP/s
power: 1000 W
multiprocessors: 148
compute_capability: 10.0
workspace: 32 MiB
devices_per_node: 8
link: {bandwidth: 900 GB/s, latency: 4 us}
network: {bandwidth: 3200 Gb/s, latency: 10 us}
transformer_engine: true
