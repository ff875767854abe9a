"""Runs each node's script in Apptainer. Unlike pyxis it is no part of Slurm, but a command that srun starts."""

from collections.abc import Sequence
from pathlib import Path

from megatron_alive.launch.cluster import Cluster
from megatron_alive.launch.shell import quote

# Where `--nv` puts the GPU driver's libraries in the container.
DRIVER_LIBRARIES = "/.singularity.d/libs"

# Without privileges, Apptainer serves an image file through a FUSE process. Slurm sends SIGTERM to that process too,
# and the container would lose its files just as the run has to save. This finds such a process among Apptainer's own.
FIND_FUSE = 'grep -ls "^PPid:.$PPID$" /proc/[0-9]*/status | xargs grep -qs "^Name:.*fuse"'
# Runs on each node, with the image and the folder to unpack it to. The files are counted since cleaners of /tmp delete
# single ones. Two jobs may unpack at once, and the first to finish wins.
UNPACK = """\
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
}"""
NO_APPTAINER = "apptainer is not on the job's PATH. Load it in the cluster file's setup, as in `module load apptainer`."
NOT_UNPACKED = (
    "The image could not be unpacked under node_cache, which a save on SIGTERM needs. Choose a node_cache with room "
    "for it, or set container_image to a folder that `apptainer build --sandbox` made."
)


def exec_words(cluster: Cluster, mounts: Sequence[str]) -> list[str]:
    """Returns the quoted words that go before a command. `batch_lines` and the batch script set their variables."""
    words = ["apptainer", "exec"]
    if cluster.gpus_per_node:
        words.append("--nv")
    for mount in mounts:
        words += ["--bind", quote(mount)]
    return [*words, "--bind", '"${code%/*}"', "--pwd", '"$code"', '"$alive_image"']


def batch_lines(cluster: Cluster, mounts: Sequence[str], srun_options: Sequence[str]) -> list[str]:
    """Returns shell that checks for Apptainer and the image, and arranges for a container that needs no FUSE."""
    image = cluster.container_image
    is_address = "://" in image
    if not (is_address or cluster.ssh.host):
        image = str(Path(image).expanduser().absolute())
    lines = [f"alive_image={quote(image)}", f"command -v apptainer > /dev/null || alive_give_up {quote(NO_APPTAINER)}"]
    if not is_address:
        no_image = f"container_image is {image!r}, which the job's first node does not have."
        lines.append(f'[ -e "$alive_image" ] || alive_give_up {quote(no_image)}')

    in_container = " ".join(exec_words(cluster, mounts))
    on_each_node = " ".join(["srun", *srun_options])
    avoid_fuse = f"""\
alive_uses_fuse() {{ {in_container} sh -c {quote(FIND_FUSE)}; }}
{UNPACK}
if [ ! -d "$alive_image" ] && alive_uses_fuse; then
    alive_version=$({{ echo "$alive_image"; stat -L -c '%s %Y' "$alive_image"; }} | cksum | tr ' ' -)
    alive_folder={quote(cluster.node_cache)}/megatron-alive-$UID/image-$alive_version
    {on_each_node} bash -c "$(declare -f alive_unpack)"'; alive_unpack "$@"' - "$alive_image" "$alive_folder" \\
        > "$code/unpack.log" 2>&1 || alive_give_up {quote(NOT_UNPACKED)}$'\\n'"$(tail -n 20 "$code/unpack.log")"
    alive_image=$alive_folder/root
fi
# Where the kernel cannot overlay the mount points, Apptainer uses FUSE for that too, unless it may use bind mounts.
if [ -d "$alive_image" ] && alive_uses_fuse; then export APPTAINER_UNDERLAY=1; fi"""
    return [*lines, avoid_fuse]


def node_lines(cluster: Cluster) -> list[str]:
    """Returns shell for the node's script, to follow the exports of `environment`."""
    # Apptainer mounts the home folder, where `pip install --user` leaves packages that would hide the image's.
    lines = ['export PYTHONNOUSERSITE="${PYTHONNOUSERSITE-1}"']
    if cluster.gpus_per_node:
        # Triton believes the image's cache of libraries, which lists a libcuda that only Docker would put there.
        lines.append(f'export TRITON_LIBCUDA_PATH="${{TRITON_LIBCUDA_PATH:-{DRIVER_LIBRARIES}}}"')
    if cluster.gpus_per_node and "LD_LIBRARY_PATH" in cluster.environment:
        lines.append(f'export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{DRIVER_LIBRARIES}"')
    return lines
