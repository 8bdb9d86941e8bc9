#!/bin/bash
#SBATCH --job-name=llama-13b
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8

HEAD_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
TP=${TP:-2}
PP=4
WIDTH=5120

MODEL=(
    --num-layers 40 --hidden-size $WIDTH --ffn-hidden-size 13824
    --num-attention-heads $((WIDTH / 128)) --vocab-size 32000
    --seq-length 4096 --max-position-embeddings 4096
    --position-embedding-type rope --normalization RMSNorm --swiglu
    --disable-bias-linear --untie-embeddings-and-output-weights
    --hidden-dropout 0 --attention-dropout 0
)
LAYOUT="--tensor-model-parallel-size $TP --pipeline-model-parallel-size $PP"
if [ "$TP" -gt 1 ]; then
    LAYOUT+=" --sequence-parallel"
fi

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 --rdzv-endpoint "$HEAD_NODE:29500" \
    pretrain_gpt.py "${MODEL[@]}" $LAYOUT --use-distributed-optimizer \
    --bf16 --micro-batch-size 1 --global-batch-size 128 \
    --save "checkpoints/$(date +%F)" 2>&1 | tee train.log
