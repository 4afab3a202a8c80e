#!/bin/bash
# Lends workers to a standing cluster, one for each task, for as long as Slurm allows.
#
#   export RAINBAND_INVITATION=...    # the last word of what `rainband invite` prints
#   sbatch --array 1-8 --partition preemptible --gpus-per-task 1 workers.sbatch
#
# In place of an invitation, give it the cluster's address and its node token:
#
#   export RAINBAND_COORDINATOR=head:7470 RAINBAND_TOKEN_FILE=...
#   export RAINBAND_TLS_CA=...    # or RAINBAND_INSECURE=1, if the cluster has no TLS
#
# With GROUP_SIZE=N and --gpus-per-task N, a task has N workers, which a run can seat as a group.
#
# With SERVERS=all, each node also runs a parameter server. Without an invitation, that needs
# RAINBAND_INSECURE=1, or a RAINBAND_TLS_CERT that names the node's NodeAddr.
#
# A minute before the time limit, or at preemption in a partition with a GraceTime, a worker hands
# in its batch and leaves, and a server hands over its runs. Otherwise Slurm kills them, and the
# cluster recovers as from any death.
#
#SBATCH --job-name=rainband-workers
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@60
set -euo pipefail
export GROUP_SIZE=${GROUP_SIZE:-1}

[[ -n ${RAINBAND_INVITATION-} ]] ||
    : "${RAINBAND_COORDINATOR:?set it to the HOST:PORT of the coordinator, or set RAINBAND_INVITATION}"

# The tasks get the node token, even if the job was given the cluster's own. Its file stays hidden
# from users' code.
if [[ -z ${RAINBAND_INVITATION-} ]]; then
    RAINBAND_TOKEN=$(rainband node-token)
    export RAINBAND_TOKEN
    [[ -z ${RAINBAND_TOKEN_FILE-} ]] || export RAINBAND_HIDE=$RAINBAND_TOKEN_FILE${RAINBAND_HIDE:+:$RAINBAND_HIDE}
    unset RAINBAND_TOKEN_FILE
fi

# In Slurm 22.05 and 23.02, srun does not inherit --cpus-per-task, and gives each task one CPU.
[[ -z ${SLURM_CPUS_PER_TASK-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# A task's GROUP_SIZE workers have a GPU each. Tasks that see more GPUs than that take the next ones.
choose_gpus() {
    local all own=() index
    IFS=, read -ra all <<< "${CUDA_VISIBLE_DEVICES-}"
    ((${#all[@]} > 1)) || return 0
    for ((index = 0; index < GROUP_SIZE; index++)); do
        own+=("${all[(SLURM_LOCALID * GROUP_SIZE + index) % ${#all[@]}]}")
    done
    CUDA_VISIBLE_DEVICES=$(IFS=,; echo "${own[*]}")
}

start_worker() {
    local name=$SLURMD_NODENAME-$SLURM_JOB_ID.$SLURM_PROCID gpus index
    choose_gpus
    ((GROUP_SIZE > 1)) || exec rainband-worker --name "$name"
    IFS=, read -ra gpus <<< "${CUDA_VISIBLE_DEVICES-}"
    trap : TERM  # Slurm signals the workers too, and the task must outlast their leaving
    for ((index = 0; index < GROUP_SIZE; index++)); do
        ((${#gpus[@]} < 2)) || CUDA_VISIBLE_DEVICES=${gpus[index]}
        rainband-worker --name "$name-$index" &
        unset RAINBAND_METRICS RAINBAND_HEALTH  # the first has those ports
    done
    until wait; do :; done
}

start_server() {
    if [[ -n ${RAINBAND_TLS_CERT-} ]]; then
        RAINBAND_ADVERTISE=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
        export RAINBAND_ADVERTISE
    fi
    unset RAINBAND_METRICS RAINBAND_HEALTH  # a worker on this node has those ports
    exec rainband-ps --name "$SLURMD_NODENAME-$SLURM_JOB_ID.server" --listen :0
}

# A task takes the first of its node's credentials that no other has locked. So later jobs come back
# as the same machines, and the cluster's list of those does not grow with every job.
join_cluster() {
    local folder=${XDG_STATE_HOME:-$HOME/.local/state}/rainband/slurm slot server=--no-server
    mkdir -p "$folder" || exit
    for ((slot = 0; ; slot++)); do
        exec 9>> "$folder/$SLURMD_NODENAME-$slot.lock" || exit
        flock --nonblock --conflict-exit-code 100 9 && break
        (($? == 100)) || exit 1
    done
    [[ ${SERVERS-} != all || $SLURM_LOCALID != 0 ]] || server=--server
    choose_gpus
    XDG_STATE_HOME=$folder/$SLURMD_NODENAME-$slot \
        exec rainband join --name "$SLURMD_NODENAME" --workers "$GROUP_SIZE" "$server"
}
export -f choose_gpus start_worker start_server join_cluster

step=(srun --no-kill --kill-on-bad-exit=0 --wait=0)
if [[ -n ${RAINBAND_INVITATION-} ]]; then
    "${step[@]}" bash -c join_cluster
elif [[ ${SERVERS-} == all ]]; then
    nodes=$SLURM_JOB_NUM_NODES
    "${step[@]}" --overlap --nodes "$nodes" --ntasks "$nodes" --gres none bash -c start_server &
    "${step[@]}" --overlap bash -c start_worker
    wait $!
else
    "${step[@]}" bash -c start_worker
fi
