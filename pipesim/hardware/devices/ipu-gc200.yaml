source: >-
  Rates, on-chip memory and its bandwidth: Graphcore's published figures. Four IPUs share one 100
  Gb/s port to the host. Assumed: a node that is an IPU-POD64, a link that is one direction of
  Graphcore's 512 Gb/s IPU-Link, the network, latencies and tuning.
kind: ipu
memory: 900 MB
memory_bandwidth: 47.5 TB/s
flops: {fp16: 250 TFLOP/s, fp32: 62.5 TFLOP/s}
devices_per_node: 64
link: {bandwidth: 32 GB/s, latency: 1 us}
network: {bandwidth: 1600 Gb/s, latency: 10 us}
host_link: {bandwidth: 25 Gb/s, latency: 10 us}
tuning: {launch_s: 0, kernel_s: 1 us, link_pair_loss: 0}
