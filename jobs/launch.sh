# launch STAGE ARGUMENT...: run a stage on every rank. On the wall-time signal it saves, and the job requeues.
launch() {
    local pid= status signalled= timer= deadline=
    trap on_wall_time_signal USR1
    trap stop_ranks TERM
    load_modules
    # The srun of Slurm 22.05 does not inherit this from its job.
    [ -z "${SLURM_CPUS_PER_TASK-}" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
    status=75
    if [ -z "$signalled" ]; then
        $LAUNCHER reion "$@" &
        pid=$!
        while wait $pid; status=$?; kill -0 $pid 2>/dev/null; do :; done
    fi
    kill $timer $deadline 2>/dev/null
    if [ $status = 75 ] || { [ -n "$signalled" ] && [ $status -gt 3 ]; }; then
        requeue
    fi
    exit $status
}

# A launcher can hang as its ranks exit, and a job that is killed at its wall time is not requeued.
stop_ranks() {
    signalled=1
    [ -n "$pid" ] || return 0
    kill -USR1 $pid
    if [ -z "$deadline" ]; then
        (sleep "${STOP_SECONDS:-480}" && kill -KILL $pid) >/dev/null 2>&1 &
        deadline=$!
    fi
}

# The signal comes up to 11 minutes before the end, which in a short job is at once. A job works for half its time.
on_wall_time_signal() {
    local start end now
    read -r start end < <(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o "%S %e")
    now=$(date +%s)
    if [[ $start$end =~ ^[0-9]+$ ]] && ((end - now <= 660 && 2 * now < start + end)); then
        (sleep $(((start + end) / 2 - now + 1)) && kill -USR1 $$) >/dev/null 2>&1 &
        timer=$!
    else
        stop_ranks
    fi
}

requeue() {
    if ((${SLURM_RESTART_COUNT:-0} >= ${MAX_REQUEUES:-100})); then
        echo "error: this job has been requeued $SLURM_RESTART_COUNT times, which is MAX_REQUEUES in the site file." \
            "Finished work is saved; submit it again, with a longer --time" >&2
    # scancel sends TERM too, and a job that was cancelled must stay so.
    elif [ "$(squeue -h -j "$SLURM_JOB_ID" -o %T)" = RUNNING ]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
}
