# shellcheck shell=bash
# Downloads. The cluster's programs are only unpacked, into $CACHE; a few build tools come from apt.

install_system_packages() { # COMMAND:PACKAGE...
  local pair missing=()
  for pair; do PATH=$PATH:/usr/lib/podman command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}"); done
  [[ ${#missing[@]} != 0 || ! $(debian_mirror) ]] || return 0
  command -v apt-get >/dev/null || die "installing needs Debian; on another system, use pack and unpack"
  say "installing ${missing[*]:-package lists} with apt"
  apt-get -qq update || say "some of apt's sources failed; going on with the rest"
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install -y \
    --no-install-recommends "${missing[@]}" >/dev/null
}

debian_mirror() { # reuse this machine's own
  # shellcheck disable=SC2016  # $(REPO_URI) is apt's syntax
  apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 2>/dev/null | sed -n 1p
}

# shellcheck source=/dev/null
debian_release() { (. /etc/os-release; echo "$VERSION_CODENAME"); }

unpack_debs() { # SUITE PACKAGE...: download with a private apt state, and only unpack
  local suite=$1 dir=$TOOLS/apt deb; shift
  mkdir -p "$dir"/{lists/partial,cache}
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(debian_mirror) $suite main" >"$dir/list"
  local apt=(apt-get -qq -o Dir::Etc::sourcelist="$dir/list" -o Dir::Etc::sourceparts=/dev/null
    -o Dir::State::lists="$dir/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$dir/cache"
    -o APT::Sandbox::User=root -o Acquire::Languages=none -o Acquire::Retries=3)
  "${apt[@]}" update
  (cd "$dir" && "${apt[@]}" download "$@")
  for deb in "$dir"/*.deb; do dpkg-deb -x "$deb" "$TOOLS/deb"; done
  rm -rf "$dir"
}

download_tools() {
  command -v micromamba >/dev/null ||
    die "Kubernetes comes from conda-forge: install micromamba (https://mamba.readthedocs.io)"
  mkdir -p "$TOOLS"/{bin,deb}
  MAMBA_ROOT_PREFIX=$TOOLS/mamba micromamba create -q -y -p "$TOOLS/conda" -c conda-forge \
    kubernetes-{server,node,client}="$K8S_VERSION" kubernetes-helm="$HELM_VERSION" runc cni-plugins jq >&2
  rm -rf "$TOOLS/mamba"
  # Debian 12's containerd (1.6) predates CDI. The newer suites' Go binaries need only glibc 2.34, so
  # they run on Debian 12 as they are.
  unpack_debs "$DEBIAN_SUITE" containerd etcd-server
  # nft (for kube-proxy) links to the C library, so it comes from the host's own release.
  unpack_debs "$(debian_release)" busybox-static \
    nftables libnftables1 libnftnl11 libmnl0 libxtables12 libjansson4 libedit2
  printf '#!/bin/sh\nLD_LIBRARY_PATH=%s exec %s "$@"\n' \
    "$TOOLS/deb/usr/lib/$(uname -m)-linux-gnu" "$TOOLS/deb/usr/sbin/nft" >"$TOOLS/bin/nft"
  chmod +x "$TOOLS/bin/nft"
  # One root file system serves as both the pause image and a small workload image.
  local root=$TOOLS/busybox applet
  mkdir -p "$root"/{bin,tmp}
  cp "$(find "$TOOLS/deb" -type f -path '*/bin/busybox')" "$root/bin/"
  for applet in $("$root/bin/busybox" --list); do
    [[ -e $root/bin/$applet ]] || ln -s busybox "$root/bin/$applet"
  done
  say "Kubernetes $K8S_VERSION downloaded to $TOOLS"
}

install_tools() {
  ! is_unpacked || return 0
  install_system_packages ip:iproute2 openssl:openssl nsenter:util-linux
  once "$TOOLS" download_tools
}

# Debian's server cannot discover targets in Kubernetes, and conda-forge has no promtool.
download_prometheus() {
  local release package=promtool; release=$(debian_release)
  [[ $release != bookworm ]] || package=prometheus
  unpack_debs "$release" "$package"
  MAMBA_ROOT_PREFIX=$TOOLS/mamba micromamba create -q -y -p "$TOOLS/conda" -c conda-forge prometheus="$PROMETHEUS_VERSION"
  mkdir "$TOOLS/bin"
  mv "$TOOLS/deb/usr/bin/promtool" "$TOOLS/conda/bin/prometheus" "$TOOLS/bin/"
  rm -rf "$TOOLS"/{mamba,conda,deb}
}

cmd_prometheus() {
  local TOOLS=$CACHE/prometheus-$PROMETHEUS_VERSION
  once "$TOOLS" download_prometheus >&2
  echo "$TOOLS/bin"
}
