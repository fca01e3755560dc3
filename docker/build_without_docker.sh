#!/usr/bin/env bash
# Build the cpu image where neither a Docker engine nor an image registry can be reached, and train `tiny` in it.
# It needs root, buildah and debootstrap. Debian 12 with its own Python stands in for the Dockerfile's base image.
#
#   docker/build_without_docker.sh WORK_DIR [OPTION...]
#
# WORK_DIR keeps the base and the image. The options go to `buildah build`: for example, a --volume with a
# pip.conf or with certificates.
set -euo pipefail
work=$(realpath "${1:?Name a folder to work in.}")
shift
cd "$(dirname "$0")/.."
mkdir -p "$work"

export BUILDAH_ISOLATION=chroot
buildah=(buildah --root "$work/storage" --runroot "$work/state" --storage-driver "${STORAGE_DRIVER:-overlay}")

if ! "${buildah[@]}" inspect --type image localhost/base >/dev/null 2>&1; then
    [ -x "$work/debian/usr/bin/apt-get" ] || debootstrap --variant=minbase bookworm "$work/debian"
    base=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add --quiet "$base" "$work/debian" /
    # As in the real base image, `python` and `pip` lie in /usr/local, and Python's headers are there.
    "${buildah[@]}" run "$base" -- sh -ec '
        apt-get update
        apt-get install -y --no-install-recommends ca-certificates python3-venv libpython3-dev
        python3 -m venv /usr/local
        rm -rf /var/lib/apt/lists/*'
    "${buildah[@]}" config --env PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin --env LANG=C.UTF-8 "$base"
    "${buildah[@]}" commit --quiet --rm "$base" localhost/base
fi

"${buildah[@]}" build --from localhost/base --pull-never --file docker/Dockerfile --target cpu \
    --tag localhost/hyperlaunch "$@" .

trap '"${buildah[@]}" rm --all >/dev/null' EXIT
run() { "${buildah[@]}" run "${@:2}" "$("${buildah[@]}" from --pull-never localhost/hyperlaunch)" -- sh -exc "$1"; }
run 'id
    hyperlaunch doctor
    hyperlaunch +recipe=tiny run.dir=/runs/tiny train.steps=10
    hyperlaunch export /runs/tiny /runs/exported'
# Generated compose files run as the caller, whom the image does not know, and whose home it lacks.
run 'hyperlaunch +recipe=tiny run.dir=/runs/tiny train.steps=2' --user 4321:4321 --env HOME=/home/caller
