# shellcheck shell=bash disable=SC2034
# Settings, paths and addresses.
#
# The control plane and node-1 share one network namespace. Further nodes get their own, joined to it
# by veth. No namespace has an uplink or a default route. Each node also has its own PID, mount, UTS,
# IPC and cgroup namespace, so the usual paths (/var/lib/kubelet, /etc/cdi, /dev) are per node, and
# killing a node's PID 1 ends all of its pods and mounts.

REPO=${SELF%/dev/cluster}
STATE=$(realpath -m "${STATE:-${TMPDIR:-/tmp}/aliquot-cluster}")
CACHE=$(realpath -m "${CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/aliquot}")
GPUS=${GPUS:-2xT4 2xA100}
NODE=${NODE:-1}
K8S_VERSION=${K8S_VERSION:-1.34.3}   # from conda-forge
HELM_VERSION=${HELM_VERSION:-3.19.0} # from conda-forge
PROMETHEUS_VERSION=2.34.0            # from conda-forge
DEBIAN_SUITE=${DEBIAN_SUITE:-trixie} # for containerd and etcd (trixie: containerd 1.7, forky: 2.x)

RUN=$STATE/run PKI=$STATE/run/pki LOGS=$STATE/run/logs
TOOLS=$CACHE/tools-$K8S_VERSION-$HELM_VERSION-$DEBIAN_SUITE
# A running cluster keeps the tools and the namespace with which it was started.
[[ ! -e $RUN/netns/1 ]] || TOOLS=$(readlink "$RUN/tools")
[[ ${NAMESPACE:-} || ! -e $RUN/netns/1 ]] || NAMESPACE=$(<"$RUN/namespace")
NAMESPACE=${NAMESPACE:-aliquot}
TOOL_PATH=$TOOLS/bin:$TOOLS/conda/bin:$TOOLS/deb/usr/bin
SYS_PATH=/usr/sbin:/usr/bin:/sbin:/bin

# These addresses exist only inside our namespaces. Node N is $NET.N; its pods are $PODS.N.0/24.
NET=198.18.0 SERVICES=198.18.1 PODS=198.19
API=https://$NET.1:443 # the same port as its Service, which can then work without kube-proxy

die() { echo "dev/cluster: $*" >&2; exit 1; }
say() { echo "[${SECONDS}s] $*" >&2; }
is_up() { [[ -e $RUN/netns/1 ]]; }
is_cgroup2() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }
is_unpacked() { [[ -e $TOOLS/unpacked ]]; }
is_at_least() { printf '%s\n' "$1" "$K8S_VERSION" | sort -CV; } # VERSION of Kubernetes
has_proxy() { [[ -x $TOOLS/conda/bin/kube-proxy ]]; }
need_up() { is_up || die "no cluster is up in $STATE: run dev/cluster up"; }
node_numbers() { seq "$(wc -w <"$RUN/gpus")"; }

wait_for() { # WHAT CMD...
  local what=$1 end=$((SECONDS + 240)); shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || die "timed out waiting for $what; see $LOGS"
    sleep 0.3
  done
}

once() { # DIR CMD...: CMD fills DIR, unless some cluster has done so before or is doing so now
  local dir=$1; shift
  [[ ! -e $dir/complete ]] || return 0
  mkdir -p "$CACHE"
  (
    flock 9
    [[ ! -e $dir/complete ]] || exit 0
    rm -rf "$dir"; mkdir "$dir"
    "$@"
    touch "$dir/complete"
  ) 9>"$dir.lock"
}

# An unpacked cluster has no virtual environment.
packed_python_path() { echo "$TOOLS/site:$REPO/src${PYTHONPATH:+:$PYTHONPATH}"; }

with_tools() { # CMD...
  ! is_unpacked || set -- PYTHONPATH="$(packed_python_path)" "$@"
  env -u http_proxy -u https_proxy -u HTTP_PROXY -u HTTPS_PROXY -u all_proxy -u ALL_PROXY \
    KUBECONFIG="$PKI/admin.conf" KUBECACHEDIR="$RUN/.kube" PATH="$TOOL_PATH:$REPO/.venv/bin:$PATH" "$@"
}

cmd_connect() {
  (($#)) || die "usage: connect CMD..."
  need_up
  with_tools nsenter --net="$RUN/netns/1" "$@"
}

cmd_exec() {
  local pid
  (($#)) || die "usage: exec CMD..."
  need_up
  [[ -s $RUN/gpus ]] || { cmd_connect "$@"; return; }
  pid=$(live_pid "$RUN/node-${NODE#node-}.pid") || die "node-${NODE#node-} is not running"
  with_tools nsenter -t "$pid" --net --mount --pid --uts --ipc env -C "$PWD" "$@"
}

kc() { cmd_connect kubectl "$@"; }
