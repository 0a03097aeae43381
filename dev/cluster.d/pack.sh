# shellcheck shell=bash
# A one-node cluster for a GPU host that has no network, no helm and no image builder.
#
# Left out: helm (the chart travels rendered) and kube-proxy (the API server's is then the only Service
# address that works). The image is assembled there, from the host's Python and the packages packed here.

# Programs that share code are neighbours in one archive, within reach of one dictionary.
archive() { # FILE TAR-ARGS...
  local file=$1; shift
  [[ ! -e $file ]] || return 0
  tar -c "$@" | xz -T1 --x86 --lzma2=preset=6,dict=128MiB >"$file.part"
  mv "$file.part" "$file"
}

pack_dependencies() { # FILE: all but NumPy, which is large and which GPU hosts have
  local dir=$STATE/pack platform options=()
  [[ ! -e $1 ]] || return 0
  for platform in manylinux2014 manylinux_2_{17,24,26,27,28,31,34}; do
    options+=(--platform "${platform}_$(uname -m)")
  done
  rm -rf "$dir"; mkdir -p "$dir"
  "$REPO/.venv/bin/python" -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' <"$REPO/pyproject.toml" |
    grep -v '^numpy' >"$dir/requirements.txt"
  "$REPO/.venv/bin/pip" install --quiet --no-compile --only-binary :all: --target "$dir/site" \
    --python-version "${HOST_PYTHON:-3.12}" "${options[@]}" --requirement "$dir/requirements.txt"
  archive "$1" -C "$dir" site
}

cmd_pack() { # DIR [HELM ARGS]: of the archives that are there already, only release.txz is made anew
  (($#)) || die "usage: pack DIR [HELM ARGS]"
  local out release=$STATE/pack-release first
  out=$(realpath -m "$1"); shift
  install_tools
  build_package
  mkdir -p "$out"
  archive "$out/control-plane.txz" -C "$TOOLS" \
    conda/bin/{kube-apiserver,kube-controller-manager,kube-scheduler,kubectl} & first=$!
  (cd "$TOOLS" && archive "$out/node.txz" conda/bin/{kubelet,runc,jq} conda/lib/lib{seccomp,jq,onig}.so* \
    conda/lib/cni/{ptp,host-local,loopback} deb/usr/bin/{etcd,containerd,ctr,containerd-shim-runc-v2} busybox)
  pack_dependencies "$out/python.txz"
  wait "$first"
  rm -rf "$release" "$out/release.txz"; mkdir -p "$release/release"
  cp -a "$REPO/src/aliquot/_native" "$release/release/"
  "$TOOLS/conda/bin/helm" template aliquot "$REPO/deploy/chart" --namespace aliquot --no-hooks \
    --kube-version "$K8S_VERSION" --api-versions resource.k8s.io/v1/DeviceClass \
    --values "$REPO/dev/values.yaml" "$@" >"$release/release/chart.yaml"
  archive "$out/release.txz" -C "$release" release
  du -m "$out"/*.txz
}

cmd_unpack() { # FILE...: each adds to $TOOLS, so the archives may arrive one at a time
  (($#)) || die "usage: unpack FILE..."
  ! is_up || die "the cluster is up: run down first"
  [[ ! -e $TOOLS/complete ]] || die "$CACHE holds installed tools: choose another CACHE"
  local file pids=()
  mkdir -p "$TOOLS/bin"
  for file; do tar -C "$TOOLS" --no-same-owner -xJf "$file" & pids+=($!); done
  for file in "${pids[@]}"; do wait "$file"; done
  # busybox's ip is enough for one node.
  PATH=$SYS_PATH command -v ip >/dev/null || ln -sf ../busybox/bin/busybox "$TOOLS/bin/ip"
  touch "$TOOLS/unpacked"
  say "unpacked into $TOOLS"
}

check_unpacked() {
  local part
  for part in conda/bin/kube-apiserver:control-plane busybox:node site:python release:release; do
    [[ -e $TOOLS/${part%:*} ]] || die "${part#*:}.txz is still to be unpacked"
  done
  [[ $NAMESPACE == aliquot ]] || die "a packed chart is rendered for the namespace aliquot"
}

assemble_image() { # DIR
  # With that variable, the bytecode would be written outside the image.
  env -u PYTHONPYCACHEPREFIX python3 "$SELF.d/host_image.py" "$1/root" --tools "$TOOLS" --package "$REPO/src/aliquot"
  # A base is an archive's blobs in one folder, with the manifest under a fixed name.
  mkdir "$1/layout"
  oci "$IMAGE" --layer "$1/root" | tar -x -C "$1/layout" --transform 's|.*/||'
  cp "$1/layout/$(grep -o '[0-9a-f]\{64\}' "$1/layout/index.json")" "$1/layout/manifest.json"
  say "$IMAGE assembled from this host's files"
}

apply_rendered_chart() {
  kc create namespace "$NAMESPACE" >/dev/null
  kc create -f "$REPO/deploy/chart/crds" >/dev/null
  wait_for "the CRDs" kc wait --for condition=Established --timeout 5s crd --all
  wait_for "the chart to be accepted" kc apply --server-side --namespace "$NAMESPACE" -f "$TOOLS/release/chart.yaml"
}
