source: >-
  bf16 rate, memory and link: the datasheet, by way of stas00/ml-engineering and
  jax-ml/scaling-book. A node is one pod; its size and the 50 Gb/s of network a chip are from Google
  Cloud's TPU v5p page. Assumed: rings that use both directions of an axis, fp32 as six bf16 passes,
  latencies and tuning.
kind: tpu
memory: 95 GiB
memory_bandwidth: 2760 GB/s
flops: {bf16: 459 TFLOP/s, fp32: 76 TFLOP/s}
devices_per_node: 8960
link: {bandwidth: 90 GB/s, latency: 1 us}
network: {bandwidth: 448 Tb/s, latency: 10 us}
fabric: 180 GB/s
tuning: {launch_s: 0, kernel_s: 1 us, link_pair_loss: 0}
