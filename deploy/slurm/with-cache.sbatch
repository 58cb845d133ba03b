#!/bin/bash
# Runs a command with a cache that pools the memory of the job's hosts, and ends with the job:
#     sbatch --nodes=4 --mem=200G with-cache.sbatch srun python train.py
#SBATCH --job-name=tensorway
set -euo pipefail

# The cache counts against the job's --mem.
memory=${TENSORWAY_MEMORY:-16GiB}
port=${CACHE_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Slurm hands these to every step, on every host.
TENSORWAY_TOKEN=$(od --address-radix=n --format=x1 --read-bytes=32 /dev/urandom | tr --delete ' \n')
TENSORWAY_ADDRESS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/\$/:$port/" | paste --serial --delimiters=,)
export TENSORWAY_TOKEN TENSORWAY_ADDRESS

# The folder is this run's own, so a node never adopts what one with other neighbours left.
folder=/dev/shm/tensorway-job-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
on_each=(srun --overlap --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --gres=none)
# shellcheck disable=SC2016 # Each host fills in its own name.
"${on_each[@]}" --kill-on-bad-exit=0 --wait=0 --label \
    sh -c 'exec tensorway serve --listen "$SLURMD_NODENAME:$0" --memory "$1" --state-dir "$2"' "$port" "$memory" "$folder" &
nodes=$!

stop() {
    # A signal to srun itself would kill the nodes, and a killed node leaves its memory file behind.
    scancel --signal=TERM "$SLURM_JOB_ID" || true
    wait "$nodes" || true
    # Pinned values outlast their node.
    "${on_each[@]}" rm -rf "$folder" || true
}
trap stop EXIT

until complaint=$(tensorway status 2>&1); do
    if ((SECONDS > 300)) || ! kill -0 "$nodes" 2>/dev/null; then
        echo "The cache did not start. $complaint" >&2
        exit 1
    fi
    sleep 1
done

"$@"
