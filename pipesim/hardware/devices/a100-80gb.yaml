source: >-
  Rates, bandwidth and link: the datasheet, by way of stas00/ml-engineering. Cache, multiprocessors
  and fp64: public listings of the chip. Capacity: what PyTorch reports in public logs. Assumed: a
  DGX A100 node with eight 200 Gb/s ports, and latencies.
memory: 79.25 GiB
memory_bandwidth: 2000 GB/s
cache: 40 MiB
flops: {bf16: 312 TFLOP/s, fp16: 312 TFLOP/s, fp32: 19.5 TFLOP/s, fp64: 19.5 TFLOP/s}
power: 400 W
multiprocessors: 108
compute_capability: 8.0
workspace: 8320 KiB
devices_per_node: 8
link: {bandwidth: 300 GB/s, latency: 6 us}
network: {bandwidth: 1600 Gb/s, latency: 10 us}
