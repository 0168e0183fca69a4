# The last task of an array has the array's own id, by which scontrol would requeue all of them.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
attempt=${SLURM_RESTART_COUNT:-0}

# Sets $state. The controller may be busy, and a signal to the job may end the query.
read_state() {
    for pause in 1 2 4 8 16; do
        state=$(squeue --noheader --jobs="$job" --states=all --format='%T %r') && return
        sleep "$pause"
    done
}

# scontrol would also revive a job that its owner has cancelled.
requeue() {
    scontrol show job "$job" | grep -q ' Requeue=0' && return
    for _ in 1 2 3; do
        read_state
        [[ $state == RUNNING* || $state == *TimeLimit ]] || return
        echo "Requeueing job $job." && scontrol requeue "$job" && return
    done
}

# srun answers SIGTERM by killing its tasks, so it gets a process group of its own. Sets $step.
start() {
    setsid srun --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=45 "${python[@]}" "$@" &
    step=$!
}
