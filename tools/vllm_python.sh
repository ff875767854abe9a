#!/bin/sh
# The servers' Python in the container image, where it lies in the `bin` of their environment.
# The image puts its own torch's libraries on LD_LIBRARY_PATH, and vLLM's torch must not load those. Every other folder
# stays, such as the driver's, or that of a site's NCCL plugin, which the trainer loads too.
set -euf
programs=$(dirname "$0")
read -r image_packages <"$programs/../image-packages.txt"

kept=
IFS=:
for folder in ${LD_LIBRARY_PATH:-}; do
    case $folder in
    "$image_packages"/*) ;;
    *) kept=${kept:+$kept:}$folder ;;
    esac
done
LD_LIBRARY_PATH=$kept exec "$programs/python" "$@"
