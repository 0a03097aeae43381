# shellcheck shell=bash
# Starting and stopping.

build_package() { is_unpacked || make -s -C "$REPO" setup >&2; }

cmd_install() {
  local download package
  install_system_packages ip:iproute2 openssl:openssl make:make \
    buildah:buildah netavark:netavark mmdebstrap:mmdebstrap
  install_tools & download=$!
  build_package & package=$!
  prepare_image
  wait "$download"
  prepare_image_store
  wait "$package"
}

# After a reboot, or a kill from outside, the files still say that the cluster is up.
clear_remains() { ! is_up || live_pid "$RUN/control-plane.pid" >/dev/null || cmd_down; }

check_machine() {
  local path h
  clear_remains
  ! is_up || die "a cluster is up in $STATE: run down first, or choose another STATE"
  for path in "$STATE" "$CACHE" "$REPO"; do
    case $path/ in
      /run/* | /dev/* | /var/cache/* | /var/lib/* | /var/log/*) die "nodes could not see $path: use another folder" ;;
      *[[:space:],:]*) die "mount options cannot hold the path '$path': use one without spaces, commas or colons" ;;
    esac
  done
  is_cgroup2 || for h in $HIERARCHIES; do
    grep -q "^[0-9]*:$h:" /proc/self/cgroup || die "on cgroup v1, $h must be mounted on its own"
  done
}

start_control_plane() { # GPUS
  rm -rf "$RUN"; mkdir -p "$LOGS" "$RUN/daemons"
  ln -s "$TOOLS" "$RUN/tools"
  echo "$NAMESPACE" >"$RUN/namespace"
  # How often the kubelet reports a change in what it offers. Its own default is 10s.
  echo "${NODE_STATUS_PERIOD:-2s}" >"$RUN/node-status-period"
  echo "${KUBELET_ROOT:-/var/lib/kubelet}" >"$RUN/kubelet-root"
  [[ ! ${ADMISSION_CONFIG:-} ]] || cp "$ADMISSION_CONFIG" "$RUN/admission.yaml"
  is_at_least 1.34 || : "${FEATURE_GATES=}"
  echo "${FEATURE_GATES-DRAConsumableCapacity=true}" >"$RUN/feature-gates"
  # Tests kill containers again and again.
  ! is_at_least 1.32 || touch "$RUN/quick-restarts"
  : >"$RUN/gpus"; [[ ! $1 ]] || echo "$1" >"$RUN/gpus"
  trap cmd_down EXIT # a failed start leaves nothing running
  make_pki
  make_network
  spawn control-plane 1 _control_plane
}

wait_for_control_plane() {
  wait_for "the API server" test -e "$RUN/api-ready"
  wait_for "the default service account" kc get serviceaccount/default configmap/kube-root-ca.crt
}

cmd_control_plane() {
  check_machine
  install_tools
  start_control_plane ""
  wait_for_control_plane
  trap - EXIT
  say "control plane ready"
}

cmd_up() { # HELM ARGS
  local n words
  read -ra words <<<"$GPUS"
  ((${#words[@]} >= 1 && ${#words[@]} <= 9)) || die "GPUS must have one to nine words, such as \"2xT4 2xA100\""
  [[ " $GPUS " != *" host "* || ${#words[@]} == 1 ]] || die "GPUS=host must stand alone: nodes cannot share real GPUs"
  check_machine
  if is_unpacked; then check_unpacked; else cmd_install; fi
  start_control_plane "${words[*]}"
  for n in $(node_numbers); do
    is_unpacked || give_image_store "$n"
    spawn "node-$n" "$n" _node "$n"
  done
  prepare_image
  for n in $(node_numbers); do
    wait_for_node "$n"
    add_simulated_gpus "$n"
  done
  load_images
  wait_for_control_plane
  for n in $(node_numbers); do
    wait_for "node-$n to be Ready" kc wait --for condition=Ready --timeout 5s "node/node-$n"
  done
  trap - EXIT # from here on, a cluster that stays up helps to find what is wrong
  say "${#words[@]} node(s) Ready"
  [[ ${CHART:-yes} != no ]] || return 0
  cmd_chart "$@"
  wait_for_chart
  wait_for_gpus
  say "Aliquot is installed in namespace $NAMESPACE; try: dev/cluster exec kubectl get gpunodes"
}

cmd_down() {
  stop_processes
  remove_network
  # Images and pods' files are most of the space, and no later cluster can use them.
  rm -rf "$RUN"/node-[1-9] "$RUN"/{etcd,code,host-image}
  say "down"
}

cmd_test() { # PYTEST ARGS
  clear_remains
  if ! is_up; then
    trap cmd_down EXIT
    "$SELF" up
  fi
  cd "$REPO" || exit
  [[ $* == *tests/* ]] || set -- tests/e2e "$@"
  export STATE CACHE
  if is_unpacked; then
    PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(packed_python_path) python3 -m pytest -p no:cacheprovider "$@"
  else
    .venv/bin/pytest "$@"
  fi
}
