# shellcheck shell=bash
# Runs the cluster file's setup in this very shell, since `module` and `ulimit` change the shell that calls them.
# The names here start with `alive_`, so that its lines do not overwrite them.
: "${alive_executor?}" "${alive_lines[*]-}" "${alive_commands[*]-}" "${alive_assigned?}" "${alive_search_paths?}"
set +vx  # NeMo-Run has the shell trace its commands, which would write a secret that a line reads into the log.
alive_code=${code:-$PWD}
exec 9>&2

# Ends the job without a requeue. `alive logs` shows the file `given-up`, and descriptor 9 is Slurm's own log.
alive_give_up() {
    trap - ERR EXIT
    printf 'error: %s\n' "$1" > "$alive_code/given-up"
    echo 2 > "$alive_code/exit-${SLURM_RESTART_COUNT:-0}"
    [ "$alive_executor" = local ] || printf 'error: %s\n' "$1" >&9
    exit 2
}
alive_failed() {
    set +eu
    alive_give_up "${alive_lines[alive_number]}: $1, so the job did not start.
$(command -p tail -n 20 "$alive_code/setup.log")"
}

declare -A alive_before
for alive_name in $(compgen -e); do alive_before[$alive_name]=${!alive_name}; done
# A command that fails inside a function or a sourced file is left to that code, as in an interactive shell.
alive_depth=${#BASH_SOURCE[@]}
alive_on_error() { ((${#BASH_SOURCE[@]} > alive_depth + 1)) || alive_failed "it failed with status $1"; }
trap 'alive_on_error $?' ERR
trap 'alive_failed "it ended the shell with status $?"' EXIT
trap 'trap - ERR EXIT; exit 143' TERM
for alive_number in "${!alive_commands[@]}"; do
    eval "${alive_commands[alive_number]}"
done < /dev/null > "$alive_code/setup.log" 2>&1
set +eux
trap - ERR EXIT TERM
unset IFS
code=$alive_code
cd "$code" || exit

# An image's own variables win over those of the job, and Apptainer drops PATH and LD_LIBRARY_PATH. So each variable
# that the lines changed, or name in an assignment, also travels as a copy, which node.sh reads. No file gets a value.
if [ "$alive_executor" = slurm ]; then
    for alive_name in $(compgen -e); do
        case $alive_name in _ | PWD | OLDPWD | SHLVL | ALIVE_SETUP_*) continue ;; esac
        alive_value=${!alive_name}
        if [[ ${alive_before[$alive_name]-unset} = "$alive_value" && " $alive_assigned " != *" $alive_name "* ]]; then
            continue
        fi
        if [[ " $alive_search_paths " = *" $alive_name "* ]]; then  # Only the folders that the lines added travel.
            IFS=: read -ra alive_folders <<< "${alive_before[$alive_name]}"
            alive_value=:$alive_value:
            for alive_folder in "${alive_folders[@]}"; do alive_value=${alive_value/":$alive_folder:"/:}; done
            while [[ $alive_value = :* ]]; do alive_value=${alive_value#:}; done
            while [[ $alive_value = *: ]]; do alive_value=${alive_value%:}; done
            [ -n "$alive_value" ] || continue
        fi
        export "ALIVE_SETUP_$alive_name=$alive_value"
    done
    set -vx
    command -v srun > /dev/null ||
        alive_give_up 'After setup, srun is no longer on the PATH. Add to the PATH, or load the module of Slurm again.'
fi
