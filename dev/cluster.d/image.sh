# shellcheck shell=bash
# Images. There is no registry, so each is loaded straight into every node's containerd.
#
# Ours is built from deploy/Containerfile, and kept until that file or the dependencies change. Code
# edited since then goes on top as one small layer, which takes seconds.

IMAGE=localhost/aliquot:dev
BASE_PACKAGES=python3-venv,ca-certificates,libstdc++6

oci() { python3 "$SELF.d/oci.py" "$@"; }

load_image() { # oci.py's arguments
  local archive n
  archive=$(mktemp "$RUN/image.XXXXXX")
  oci "$@" >"$archive"
  for n in $(node_numbers); do
    NODE=$n cmd_exec ctr -n k8s.io images import "$archive" >/dev/null
  done
  rm "$archive"
}

cmd_image() { # NAME DIR [CMD...]
  (($# >= 2)) || die "usage: image NAME DIR [CMD...]"
  [[ -d $2 ]] || die "$2 is not a folder"
  need_up
  local base=()
  case ${FROM:-} in
    "") ;;
    aliquot)
      base=(--base "$RUN/image" --base-is-loaded)
      [[ ! -d $RUN/code ]] || base+=(--layer "$RUN/code") ;;
    *) die "FROM can only be aliquot" ;;
  esac
  load_image "$1" "${base[@]}" --layer "$2" --command "${@:3}"
}

make_base() { # DIR: Debian with Python, standing in for the Containerfile's default base
  # shellcheck disable=SC2016  # mmdebstrap passes the root as $1
  mmdebstrap --quiet --variant=essential --include="$BASE_PACKAGES" --skip=check/empty \
    --dpkgopt='path-exclude=/usr/share/'{doc,info,locale,man}'/*' --dpkgopt=force-unsafe-io \
    --aptopt='APT::Sandbox::User "root"' --aptopt='Acquire::Retries "3"' \
    --setup-hook='apt-config dump | grep -i "^Acquire::https\?::Proxy" >"$1/etc/apt/apt.conf.d/proxy" || true' \
    --customize-hook='rm "$1/etc/apt/apt.conf.d/proxy"' \
    "$(debian_release)" "$1/rootfs.tar" "deb $(debian_mirror) $(debian_release) main"
  say "base file system made"
}

source_digest() {
  (cd "$REPO" && find src native -type f ! -path '*/__pycache__/*' ! -path '*/_native/*' -print0 |
    sort -z | xargs -0 sha256sum | sha256sum)
}

build_image() { # DIR
  local dir=$1 base container index bundle=/etc/ssl/certs/ca-certificates.crt
  base=$CACHE/base-$(debian_release)-$(sha256sum <<<"$BASE_PACKAGES" | cut -c1-12)
  once "$base" make_base "$base"
  local buildah=(buildah --root "$dir/storage" --runroot "$dir/runroot" --storage-driver overlay)
  container=$("${buildah[@]}" from scratch)
  "${buildah[@]}" add --quiet "$container" "$base/rootfs.tar" /
  "${buildah[@]}" config --env PATH="/usr/local/bin:$SYS_PATH" "$container"
  "${buildah[@]}" commit --quiet --rm "$container" localhost/base:dev >/dev/null
  source_digest >"$dir/sources"
  # The build reaches the package index as this machine's pip does.
  index=${PIP_INDEX_URL:-$(python3 -m pip config get global.index-url 2>/dev/null || true)}
  "${buildah[@]}" build --isolation chroot --network host --pull-never \
    --ulimit nofile=4096:4096 --ulimit nproc=4096:4096 --volume "$bundle:/run/ca.crt:ro" \
    --build-arg BASE=localhost/base:dev --build-arg PIP_CERT=/run/ca.crt \
    ${index:+--build-arg "PIP_INDEX_URL=$index"} \
    --file "$REPO/deploy/Containerfile" --tag "$IMAGE" "$REPO" >"$dir/build.log" 2>&1 ||
    { tail -n 40 "$dir/build.log" >&2; die "the image did not build; see $dir/build.log"; }
  container=$("${buildah[@]}" from "$IMAGE")
  (cd "$("${buildah[@]}" mount "$container")" && echo opt/aliquot/lib/*/site-packages/aliquot) >"$dir/package"
  "${buildah[@]}" push --quiet --disable-compression "$IMAGE" "dir:$dir/layout"
  "${buildah[@]}" rm --all >/dev/null
  umount "$dir/storage/overlay" 2>/dev/null || true
  rm -rf "$dir/storage" "$dir/runroot"
  say "$IMAGE built from deploy/Containerfile"
}

image_folder() {
  ! is_unpacked || { echo "$RUN/host-image"; return; }
  echo "$CACHE/image-$({ echo "$BASE_PACKAGES"; cat "$REPO/deploy/Containerfile"; sed -n '/^dependencies/,/^]/p' "$REPO/pyproject.toml"; } |
    sha256sum | cut -c1-12)"
}

prepare_image() {
  local dir; dir=$(image_folder)
  if is_unpacked; then
    once "$dir" assemble_image "$dir"
  else
    once "$dir" build_image "$dir"
  fi
}

load_our_image() {
  local dir options=() layer=$RUN/code
  dir=$(image_folder)
  [[ $(readlink "$RUN/image") != "$dir/layout" ]] || options+=(--base-is-loaded)
  rm -rf "$layer"
  if ! is_unpacked && [[ $(<"$dir/sources") != "$(source_digest)" ]]; then
    mkdir -p "$layer/$(<"$dir/package")"
    "$REPO/.venv/bin/python" -m compileall -q "$REPO/src/aliquot"
    cp -a "$REPO/src/aliquot/." "$layer/$(<"$dir/package")"
    touch "$layer/$(<"$dir/package")/.wh..wh..opq" # hides files that have since been deleted
    options+=(--layer "$layer")
  fi
  load_image "$IMAGE" --base "$dir/layout" "${options[@]}"
  ln -sfn "$dir/layout" "$RUN/image"
}

load_images() {
  local layer=$RUN/kube-scheduler
  load_image localhost/pause:local --layer "$TOOLS/busybox" --command sleep 2147483647
  load_image localhost/busybox:local --layer "$TOOLS/busybox" --command sh
  load_our_image
  # The stock scheduler, at the path that it has in Kubernetes' own image.
  mkdir -p "$layer/usr/local/bin"
  ln "$TOOLS/conda/bin/kube-scheduler" "$layer/usr/local/bin/" 2>/dev/null ||
    cp "$TOOLS/conda/bin/kube-scheduler" "$layer/usr/local/bin/"
  FROM=aliquot cmd_image localhost/kube-scheduler:dev "$layer" kube-scheduler
}
