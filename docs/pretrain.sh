#!/bin/bash
# Llama 3 8B on two nodes of eight H100s, with a layout that was never tuned.
NODES=2

MODEL_ARGS=(
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336
    --num-attention-heads 32 --group-query-attention --num-query-groups 8
    --seq-length 8192 --max-position-embeddings 8192
    --position-embedding-type rope --rotary-base 500000
    --normalization RMSNorm --swiglu --disable-bias-linear
    --untie-embeddings-and-output-weights
    --attention-dropout 0 --hidden-dropout 0
    --tokenizer-type NullTokenizer --vocab-size 128256
)
TRAINING_ARGS=(
    --micro-batch-size 1 --global-batch-size 128
    --bf16 --lr 3e-4 --train-iters 1000 --mock-data
)
PARALLEL_ARGS=(
    --tensor-model-parallel-size 4 --sequence-parallel
    --pipeline-model-parallel-size 2
    --use-distributed-optimizer
)

export CUDA_DEVICE_MAX_CONNECTIONS=1
torchrun --nnodes $NODES --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR" \
    pretrain_gpt.py "${MODEL_ARGS[@]}" "${TRAINING_ARGS[@]}" "${PARALLEL_ARGS[@]}"
