#!/bin/bash
# Lends workers to a standing cluster, one for each task, for as long as Slurm allows.
#
#   export RAINBAND_COORDINATOR=head:7470 RAINBAND_TOKEN_FILE=...    # and any RAINBAND_TLS_*
#   sbatch --array 1-8 --partition preemptible --gpus-per-task 1 workers.sbatch
#
# A minute before the time limit, or at preemption in a partition with a GraceTime, a worker hands
# in its batch and leaves. Otherwise Slurm kills it, and others compute that batch again.
#
#SBATCH --job-name=rainband-workers
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@60
set -euo pipefail

: "${RAINBAND_COORDINATOR:?set it to the HOST:PORT of the coordinator}"

# In Slurm 22.05 and 23.02, srun does not inherit --cpus-per-task, and gives each task one CPU.
[[ -z ${SLURM_CPUS_PER_TASK-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# Tasks that see several GPUs take one each.
start_worker() {
    IFS=, read -ra gpus <<< "${CUDA_VISIBLE_DEVICES-}"
    ((${#gpus[@]} < 2)) || export CUDA_VISIBLE_DEVICES=${gpus[SLURM_LOCALID % ${#gpus[@]}]}
    exec rainband-worker --name "$SLURMD_NODENAME-$SLURM_JOB_ID.$SLURM_PROCID"
}
export -f start_worker

srun --no-kill --kill-on-bad-exit=0 --wait=0 bash -c start_worker
