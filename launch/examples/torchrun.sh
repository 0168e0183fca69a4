#!/bin/bash
# Trains under plain torchrun (torch 2.13 or later), for a scheduler other than SLURM. Run it on every machine:
#
#   NODES=2 NODE_RANK=0 ADDRESS=first-host:29500 launch/examples/torchrun.sh RECIPE --data.path DIR
#
# SIGTERM or SIGUSR1 makes it save and stop. torchrun hides that from the exit status, so read RUN/status.json.
set -euo pipefail

# torchrun reads `$` as the start of a macro, and `$$` as the character.
arguments=("${@//\$/\$\$}")

exec torchrun \
    --nnodes="${NODES:-1}" \
    --node-rank="${NODE_RANK:-${SLURM_NODEID:-0}}" \
    --rdzv-endpoint="${ADDRESS:-127.0.0.1:29500}" \
    --nproc-per-node="${NPROC:-gpu}" \
    --signals-to-handle=SIGTERM,SIGUSR1,SIGINT \
    --shutdown-timeout=600 \
    -m -- mome_launch train "${arguments[@]}"
