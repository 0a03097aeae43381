# An Ubuntu GPU node, from the distribution's own repositories.
#   In a cluster:    kubectl apply -f apt.yaml && kubectl get nci
#   On one machine:  aliquot host plan apt.yaml && sudo aliquot host apply apt.yaml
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
