# Adds NVIDIA's runtime as a handler, for pods that need more of it than CDI gives. Aliquot itself does not.
# The same item works for containerd 1 and 2, k3s, RKE2 and CRI-O.
apiVersion: node.shturval.tech/v1beta2
kind: NodeConfigItem
metadata:
  name: nvidia-handler
spec:
  priority: 30
  nodeconfigselector:
    nvidia.com/gpu.present: "true"
  packages:
    - {name: nvidia-container-toolkit}
  runtimecfg:
    configSections:
      - path: plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia
        params:
          - {key: runtime_type, value: io.containerd.runc.v2}
      - path: plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia.options
        params:
          - {key: BinaryName, value: /usr/bin/nvidia-container-runtime}
          - {key: SystemdCgroup, value: true}
