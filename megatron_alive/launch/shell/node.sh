# shellcheck shell=bash
# Starts the job's program, inside any container. What is exported here wins over the image's own variables.
: "${alive_python?}" "${alive_in_apptainer?}" "${alive_has_gpus?}" "${alive_search_paths?}"
if [ -n "$alive_in_apptainer" ]; then
    # Apptainer mounts the home folder, where `pip install --user` leaves packages that would hide the image's.
    export PYTHONNOUSERSITE="${PYTHONNOUSERSITE-1}"
    if [ -n "$alive_has_gpus" ]; then
        driver=/.singularity.d/libs  # where --nv puts the GPU driver's libraries
        # Triton believes the image's cache of libraries, which lists a libcuda that only Docker would put there.
        export TRITON_LIBCUDA_PATH="${TRITON_LIBCUDA_PATH:-$driver}"
        [[ :$LD_LIBRARY_PATH: = *:$driver:* ]] || export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$driver"
    fi
fi
# These are the copies that setup.sh made. A search path keeps the image's folders, behind those that setup added.
for copy in "${!ALIVE_SETUP_@}"; do
    name=${copy#ALIVE_SETUP_} value=${!copy}
    if [[ " $alive_search_paths " = *" $name "* ]]; then value+=${!name:+:${!name}}; fi
    export "$name=$value"
done
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
exec "$alive_python" -m megatron_alive.launch.job
