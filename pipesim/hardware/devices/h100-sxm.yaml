source: >-
  Rates, bandwidth and link: the datasheet, by way of stas00/ml-engineering. Cache, multiprocessors
  and fp64: public listings of the chip. Capacity: what PyTorch reported on the measured card.
  Assumed: a DGX H100 node with eight 400 Gb/s ports, and latencies.
memory: 85017493504
memory_bandwidth: 3350 GB/s
cache: 50 MiB
flops: {fp8: 1979 TFLOP/s, bf16: 989 TFLOP/s, fp16: 989 TFLOP/s, fp32: 67 TFLOP/s, fp64: 67 TFLOP/s}
power: 700 W
multiprocessors: 132
compute_capability: 9.0
workspace: 32 MiB
devices_per_node: 8
link: {bandwidth: 450 GB/s, latency: 4 us}
network: {bandwidth: 3200 Gb/s, latency: 10 us}
transformer_engine: true
