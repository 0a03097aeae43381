# shellcheck shell=bash
# The chart, with this cluster's images.

cmd_chart() { # HELM ARGS
  need_up
  if is_unpacked; then
    (($# == 0)) || die "an unpacked cluster has no helm: its chart was rendered by pack"
    apply_rendered_chart
  else
    cmd_connect helm upgrade --install aliquot "$REPO/deploy/chart" --namespace "$NAMESPACE" --create-namespace \
      --values "$REPO/dev/values.yaml" "$@" >/dev/null
  fi
}

wait_for_chart() {
  local workload
  for workload in daemonset/aliquot-agent deployment/aliquot-controller; do
    kc -n "$NAMESPACE" rollout status --timeout 240s "$workload" >/dev/null ||
      die "$workload did not start: see dev/cluster exec kubectl -n $NAMESPACE describe pods"
  done
}

offers_gpus() { # N
  kc get node "node-$1" -o 'jsonpath={.status.allocatable}' | grep -q '"nvidia.com/[^"]*":"[1-9]'
}

wait_for_gpus() {
  local n
  for n in $(node_numbers); do
    case $(gpus_of "$n") in
      none | *:bare) ;;
      *) wait_for "node-$n to offer its GPUs (try kubectl describe gpunodes)" offers_gpus "$n" ;;
    esac
  done
}

cmd_reload() { # HELM ARGS
  need_up
  build_package
  prepare_image
  load_our_image
  kc apply --server-side --force-conflicts -f "$REPO/deploy/chart/crds" >/dev/null
  cmd_chart "$@"
  kc -n "$NAMESPACE" delete pods -l 'app.kubernetes.io/name=aliquot,app.kubernetes.io/component in (agent,controller)' >/dev/null
  wait_for_chart
  say "reloaded"
}
