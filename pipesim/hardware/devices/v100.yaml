source: >-
  Rates, bandwidth and cache: public listings of the 32 GB SXM2 card, which has no bf16 units. A
  pair of cards has one or two of the six 25 GB/s links, so the link is their mean. Capacity: what
  PyTorch reports in public logs. Assumed: the multiprocessors, fp64 at half of fp32, a DGX-1 node
  with four 100 Gb/s ports, and latencies.
memory: 31.7 GiB
memory_bandwidth: 900 GB/s
cache: 6 MiB
flops: {fp16: 125 TFLOP/s, bf16: 15.7 TFLOP/s, fp32: 15.7 TFLOP/s, fp64: 7.8 TFLOP/s}
power: 300 W
multiprocessors: 80
compute_capability: 7.0
workspace: 8320 KiB
devices_per_node: 8
link: {bandwidth: 37.5 GB/s, latency: 8 us}
network: {bandwidth: 400 Gb/s, latency: 10 us}
fabric: 150 GB/s
