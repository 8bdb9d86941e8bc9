source: >-
  All assumed: a core at 3 GHz with two 256-bit multiply-add units, and processes that talk over
  loopback. Run `pipesim calibrate` for a real one.
kind: cpu
memory: 16 GiB
memory_bandwidth: 20 GB/s
cache: 16 MiB
flops: {fp32: 96 GFLOP/s, fp64: 48 GFLOP/s}
devices_per_node: 64
link: {bandwidth: 3 GB/s, latency: 100 us}
network: {bandwidth: 10 Gb/s, latency: 100 us}
tuning: {launch_s: 0, kernel_s: 5 us, sustained_clock: 1, matmul_depth: 8, link_pair_loss: 0}
