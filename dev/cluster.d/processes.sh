# shellcheck shell=bash
# Process trees. The control plane and each node is a PID namespace whose PID 1 is this script.

spawn() { # NAME NETNS-NUMBER SUBCOMMAND...
  local name=$1 n=$2; shift 2
  # env -i: the caller's proxy settings and the like must not reach the cluster.
  in_net "$n" env -i STATE="$STATE" CACHE="$CACHE" PATH="$TOOL_PATH:$SYS_PATH" \
    setsid -f unshare --pid --fork --mount --uts --ipc "$SELF" "$@" </dev/null >"$LOGS/$name.log" 2>&1
  wait_for "$name to start" test -s "$RUN/$name.pid"
}

become_init() { # NAME: record our host PID and start time (/proc is still the host's here)
  local stat; read -ra stat </proc/self/stat
  echo "${stat[0]} ${stat[21]}" >"$RUN/$1.pid"
  # The kubelet's log clean-up can delete files in its working directory. Give it an empty one.
  mkdir -p "$RUN/cwd-$1"; cd "$RUN/cwd-$1" || exit
}

live_pid() { # PIDFILE: print the PID, only if it is still the process that we started
  local pid started stat
  { read -r pid started <"$1" && read -ra stat <"/proc/$pid/stat"; } 2>/dev/null || return 1
  [[ ${stat[21]} == "$started" && ${stat[2]} != Z ]] && echo "$pid"
}
is_gone() { ! live_pid "$1"; }

supervise() { # NAME CMD...: restart on exit, as systemd would
  local name=$1; shift
  while :; do
    "$@" >>"$LOGS/$name.log" 2>&1 &
    echo $! >"$RUN/daemons/$name"
    wait $! || true
    rm "$RUN/daemons/$name"
    sleep 1
  done &
}

cmd_kill() { # DAEMON [SIGNAL]
  local tree=node-${NODE#node-} name=${1:-}-${NODE#node-} init
  case ${1:-} in
    kubelet | containerd) ;;
    apiserver | etcd | scheduler | controller-manager) tree=control-plane name=$1 ;;
    *) die "usage: kill kubelet|containerd|apiserver|etcd|scheduler|controller-manager [SIGNAL]" ;;
  esac
  init=$(live_pid "$RUN/$tree.pid") || die "$tree is not running"
  wait_for "$name to be running" test -s "$RUN/daemons/$name"
  # The recorded PID has a meaning only inside that tree's namespace.
  # shellcheck disable=SC2016
  nsenter -t "$init" --pid sh -c 'kill -s "$0" "$1"' "${2:-KILL}" "$(<"$RUN/daemons/$name")"
}

stop_processes() {
  local file pid dir
  for file in "$RUN"/node-*.pid "$RUN/control-plane.pid"; do
    if pid=$(live_pid "$file"); then # the kernel ends the rest of its PID namespace
      kill -KILL "$pid"
      wait_for "process $pid to end" is_gone "$file"
    fi
    rm -f "$file"
  done
  [[ -f $RUN/cgroups ]] || return 0
  while read -r dir; do # only the cgroups that up made
    [[ ! -d $dir ]] || wait_for "$dir to empty" find "$dir" -depth -type d -delete
  done <"$RUN/cgroups"
  rm "$RUN/cgroups"
}
