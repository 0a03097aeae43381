# An Ubuntu GPU node, from the distribution's own repositories.
#   In a cluster:    kubectl apply -f examples/node-setup/apt.yaml && kubectl get nci
#   On one machine:  aliquot host plan examples/node-setup/apt.yaml, then as root `apply` in place of `plan`
apiVersion: node.shturval.tech/v1beta2
kind: NodeConfigItem
metadata:
  name: gpu-driver
spec:
  priority: 10
  nodeconfigselector:
    nvidia.com/gpu.present: "true"
    feature.node.kubernetes.io/system-os_release.ID: ubuntu
  kernelmodules:
    - {name: nouveau, blacklist: true}
  packages:
    - {name: linux-headers-generic}
    - {name: nvidia-headless-580-server, setlock: true}
    - {name: nvidia-utils-580-server, setlock: true}
