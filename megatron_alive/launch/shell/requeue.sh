# shellcheck shell=bash
# Carries a run past the job's time limit. This runs outside any container, since only there is Slurm's client.
: "${code?}" "${run_dir?}" "${step_folders[*]?}" "${answer_folders[*]?}" "${is_smoke_test?}" "${no_requeue?}"

# Prints how far the run has come: its newest checkpoint and step of a staged warm-up, or the sizes of its answers.
newest() {
    for folder in "${step_folders[@]}"; do
        printf '%s\n' "$run_dir/$folder"/* | sed 's|.*/||' | grep -v 'damaged\|[*]' | tail -n 1
    done
    for folder in "${answer_folders[@]}"; do stat -c %s "$run_dir/$folder"/*.jsonl 2> /dev/null; done
}
# Each attempt adds what `newest` prints at its start to the file `starts`. At its exit the job requeues itself, unless
# the last two attempts both began where the run still is.
requeue_while_advancing() {
    # Finished, or stopped by a mistake that another job would meet too.
    grep -qsx '[02]' "$code/exit-${SLURM_RESTART_COUNT:-0}" && return
    [ -e "$code/given-up" ] && return
    # Not after scancel.
    for _ in 1 2 3 4 5 6; do state=$(squeue -h -j "$SLURM_JOB_ID" -o '%T %r') && break; sleep 10; done
    grep -q '^RUNNING\|TimeLimit' <<< "$state" || return
    if [ "$(tail -n 2 "$code/starts" | grep -cx "at $(newest | xargs)")" = 2 ]; then
        echo "Two jobs in a row saved no new step. Giving up." | tee "$code/given-up"
    else
        for _ in 1 2 3 4 5 6; do
            refusal=$(scontrol requeue "$SLURM_JOB_ID" 2>&1) && return
            grep -q disabled <<< "$refusal" && break
            sleep 10
        done
        echo "Slurm refused to requeue the job: $refusal. Repeat the launch command to resume." | tee "$code/given-up"
    fi
}

# NeMo-Run's own `sbatch --requeue` wins over the script's option.
[ -z "$no_requeue" ] || scontrol update JobId="$SLURM_JOB_ID" Requeue=0
if [ -z "$is_smoke_test" ]; then
    ALIVE_JOB_END=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)  # in seconds since the epoch
    export ALIVE_JOB_END
    echo "at $(newest | xargs)" >> "$code/starts"
    trap : TERM
    trap 'set +e; requeue_while_advancing' EXIT
fi
