source: >-
  bf16 rate, memory, links and the network of a pod: Google Cloud's TPU v6e page. A node is one pod
  of 256. Assumed: fp8 no faster than bf16, rings that use both directions of an axis, fp32 as six
  bf16 passes, latencies and tuning.
kind: tpu
memory: 32 GiB
memory_bandwidth: 1638 GB/s
flops:
  fp8: 918 TFLOP/s
  bf16: 918 TFLOP/s
  fp32: 153 TFLOP/s
devices_per_node: 256
link: {bandwidth: 100 GB/s, latency: 1 us}
network: {bandwidth: 25.6 Tb/s, latency: 10 us}
fabric: 200 GB/s
tuning: {launch_s: 0, kernel_s: 1 us, link_pair_loss: 0}
same_chip: tpu-v5e
