#!/bin/bash
# Starts a cluster inside the allocation, trains on it, and exits with the run's status.
#
#   sbatch --nodes 3 --cpus-per-task 8 --mem 32G --time 4:00:00 \
#       train.sbatch OUT MODEL.py|SPEC.yaml [flags of `rainband train`]
#
# Each task is a worker, and `workers` is set to their number. OUT must be on a file system that
# all nodes share. SERVERS is how many nodes also run a parameter server, or `all` for one beside
# every worker. A job that is requeued carries on from its last checkpoint, and one that nears its
# time limit saves and requeues itself. The cluster's state is in OUT/.rainband/slurm, and stays
# there after the run, so that a larger --epochs can continue it.
#
# With GROUP_SIZE=N and --gpus-per-task N, each task is a group of N processes, with a GPU each.
#
#SBATCH --job-name=rainband
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

out=${1:?usage: sbatch train.sbatch OUT MODEL.py [FLAGS]}
shift
hidden=$out/.rainband
cluster=$hidden/slurm
name=job
export GROUP_SIZE=${GROUP_SIZE:-1}
workers=${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES}
servers=${SERVERS:-$((SLURM_JOB_NUM_NODES < 2 ? 1 : 2))}
[[ $servers != all ]] || servers=$SLURM_JOB_NUM_NODES

# In Slurm 22.05 and 23.02, srun does not inherit --cpus-per-task, and gives each task one CPU.
[[ -z ${SLURM_CPUS_PER_TASK-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# Slurm's name for a node need not resolve.
address_of() { scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'; }

start_server() {
    exec rainband-ps --name "server-$SLURM_PROCID" --listen :0 \
        --advertise "$(address_of "$SLURMD_NODENAME")"
}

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
    local name=worker-$SLURM_PROCID gpus index
    choose_gpus
    ((GROUP_SIZE > 1)) || exec rainband-worker --name "$name"
    IFS=, read -ra gpus <<< "${CUDA_VISIBLE_DEVICES-}"
    trap : TERM  # Slurm signals the workers too, and the task must outlast their leaving
    for ((index = 0; index < GROUP_SIZE; index++)); do
        ((${#gpus[@]} < 2)) || CUDA_VISIBLE_DEVICES=${gpus[index]}
        rainband-worker --name "$name-$index" &
    done
    until wait; do :; done
}
export -f address_of choose_gpus start_server start_worker

has_run() { [[ -e $hidden/run.json || -e $hidden/completed.json ]]; }

# Earlier releases kept an unfinished run's state in OUT/cluster.
if has_run && [[ ! -e $cluster && -f $out/cluster/state/rainband.db ]]; then
    mkdir "$cluster"
    mv "$out/cluster/state" "$cluster/state"
fi

# --overwrite is for the job's first start alone.
flags=()
((GROUP_SIZE < 2)) || flags+=(--processes-per-worker "$GROUP_SIZE")
for flag in "$@"; do
    if [[ $flag != --overwrite ]]; then
        flags+=("$flag")
    elif ((${SLURM_RESTART_COUNT:-0} == 0)); then
        flags+=("$flag")
        rm -rf "$hidden"/{run,completed}.json "$cluster"
    fi
done
! has_run || flags+=(--resume)

# Others can reach these nodes, so every link has TLS, with certificates made for this allocation.
rm -rf "$cluster/certs"
mkdir -p "$cluster"
mapfile -t addresses < <(address_of "$SLURM_JOB_NODELIST")
rainband certs --out "$cluster/certs" "${addresses[@]}" > /dev/null
export RAINBAND_TOKEN_FILE=$cluster/certs/token RAINBAND_TLS_CA=$cluster/certs/ca.pem
export RAINBAND_TLS_CERT=$cluster/certs/node.pem RAINBAND_TLS_KEY=$cluster/certs/node.key
export RAINBAND_TLS_CLIENT_AUTH=1
port=$((20000 + SLURM_JOB_ID % 10000))
RAINBAND_ADDRESS=$(address_of "$SLURMD_NODENAME"):$port
export RAINBAND_ADDRESS RAINBAND_COORDINATOR=$RAINBAND_ADDRESS
unset RAINBAND_METRICS RAINBAND_HEALTH  # services that share a node cannot share a port

declare -A pids
status=1

# shellcheck disable=SC2317  # the trap calls it
finish() {
    # Through Slurm, since an srun that is signalled kills its tasks outright.
    if timeout 3 scancel --quiet --signal TERM "$SLURM_JOB_ID"; then
        for pid in ${pids[workers]-} ${pids[servers]}; do
            timeout 20 tail --pid "$pid" -f /dev/null || true
        done
    fi
    kill "${pids[@]}" 2> /dev/null || true
    wait
    if ((status == 0)) && has_run; then
        rm -rf "$cluster"/{certs,*.log,state/reserve}
    elif ((status == 0)); then
        rm -rf "$cluster"
    fi
}

give_up() {
    echo "rainband: $1; the logs are in $cluster" >&2
    exit 1
}

check_services() {
    for part in coordinator servers workers; do
        kill -0 "${pids[$part]-$$}" 2> /dev/null || give_up "the $part ended before the run did"
    done
}

# shellcheck disable=SC2317
save_and_requeue() {
    timeout 90 rainband pause "$name" || (($? == 124)) || return 0  # it has just ended by itself
    scontrol requeue "$SLURM_JOB_ID"
    sleep 600
}

rainband-coordinator --listen ":$port" --state "$cluster/state" 2>> "$cluster/coordinator.log" &
pids[coordinator]=$!
step=(srun --overlap --no-kill --kill-on-bad-exit=0 --wait=0 --error "$cluster/%s-%N.log")
"${step[@]}" --nodes "$servers" --ntasks "$servers" --gres none bash -c start_server &
pids[servers]=$!
trap finish EXIT

# A run that is resumed goes to the servers that are there when its first worker is.
until [[ $(rainband nodes 2> /dev/null | grep -c server-) == "$servers" ]]; do
    check_services
    ((SECONDS < 600)) || give_up "not every server started within 10 minutes"
    sleep 1
done
"${step[@]}" --ntasks "$workers" bash -c start_worker &
pids[workers]=$!

trap save_and_requeue USR1
rainband train --workers "$workers" "${flags[@]}" --name "$name" --out "$out" &
pids[train]=$!
while kill -0 "${pids[train]}" 2> /dev/null; do
    check_services
    sleep 1
done
wait "${pids[train]}" && status=0 || status=$?
exit "$status"
