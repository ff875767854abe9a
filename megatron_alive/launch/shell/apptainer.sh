# shellcheck shell=bash
# Checks for Apptainer and the image, and arranges for a container that needs no FUSE. It follows setup.sh.
: "${code?}" "${alive_image?}" "${alive_cache?}" "${alive_exec[*]?}" "${alive_srun[*]?}"
command -v apptainer > /dev/null || alive_give_up \
    "apptainer is not on the job's PATH. Load it in the cluster file's setup, as in \`module load apptainer\`."
[[ $alive_image = *://* || -e $alive_image ]] ||
    alive_give_up "container_image is '$alive_image', which the job's first node does not have."

# Without privileges, Apptainer serves an image file through a FUSE process. Slurm sends SIGTERM to that process too,
# and the container would lose its files just as the run has to save. This finds such a process among Apptainer's own.
alive_uses_fuse() {
    # shellcheck disable=SC2016 # The container's shell expands it.
    local search='grep -ls "^PPid:.$PPID$" /proc/[0-9]*/status | xargs grep -qs "^Name:.*fuse"'
    "${alive_exec[@]}" "$alive_image" sh -c "$search"
}
# Runs on each node, with the image and the folder to unpack it to. The files are counted since cleaners of /tmp delete
# single ones. Two jobs may unpack at once, and the first to finish wins.
alive_unpack() {
    local private=${2%/*} scratch status
    (umask 077 && mkdir -p "$private") || return
    if [ -L "$private" ] || [ ! -O "$private" ]; then echo "$private belongs to another user."; return 1; fi
    [ "$(find "$2/root" 2> /dev/null | wc -l)" = "$(cat "$2/count" 2> /dev/null)" ] && return
    [ ! -e "$2" ] || { chmod -R u+rwX "$2"; rm -rf "$2"; }
    scratch=$(mktemp -d "$2.XXXXXX") || return
    APPTAINER_TMPDIR=$scratch apptainer build --sandbox "$scratch/root" "$1" &&
        find "$scratch/root" | wc -l > "$scratch/count" &&
        { mv -T "$scratch" "$2" || [ -e "$2/count" ]; }
    status=$?
    [ ! -e "$scratch" ] || { chmod -R u+rwX "$scratch"; rm -rf "$scratch"; }
    return $status
}

if [ ! -d "$alive_image" ] && alive_uses_fuse; then
    alive_version=$({ echo "$alive_image"; stat -L -c '%s %Y' "$alive_image"; } | cksum | tr ' ' -)
    alive_folder=$alive_cache/megatron-alive-$UID/image-$alive_version
    "${alive_srun[@]}" bash -c "$(declare -f alive_unpack)"'; alive_unpack "$@"' - "$alive_image" "$alive_folder" \
        > "$code/unpack.log" 2>&1 || alive_give_up "The image could not be unpacked under node_cache, which a save \
on SIGTERM needs. Choose a node_cache with room for it, or set container_image to a folder that \
\`apptainer build --sandbox\` made."$'\n'"$(tail -n 20 "$code/unpack.log")"
    alive_image=$alive_folder/root
fi
# Where the kernel cannot overlay the mount points, Apptainer uses FUSE for that too, unless it may use bind mounts.
if [ -d "$alive_image" ] && alive_uses_fuse; then export APPTAINER_UNDERLAY=1; fi
