# shellcheck shell=sh
# What `alive` asks of the machine from which jobs are submitted, which may be at the other end of SSH.
question=$1
shift
case $question in
    nodes) sinfo -h -e -o '%P %c %m %G' "$@" ;;
    state) squeue -h -j "$1" -o '%T (%r)' 2>&1 || echo failed ;;
    cancel-slurm) scancel "$1" ;;
    cancel-local) kill "$(cat "$2/code/pid")" ;;
    log-slurm) cd "$1" && { printf '%s\n' log-*.out | sort -V | xargs cat; cat code/given-up; } ;;
    log-local) cat "$1"/*/*/*/*/combined.log "$1/code/given-up" ;;
    exit-status) cd "$1/code" && printf '%s\n' exit-* | sort -V | tail -n 1 | xargs cat ;;
    progress)  # Prints three lines, of which any may be empty: the last step, checkpoint and exported step.
        step=$(tail -n 1 "$1" | sed -n 's/^{"step":\([0-9]*\).*/\1/p')
        saved=$(cd "$2" && printf '%s\n' * | grep -x 'step_[0-9]*' | tail -n 1)
        printf '%s\n' "$step" "$saved" "$(cat "$3")" ;;
esac
