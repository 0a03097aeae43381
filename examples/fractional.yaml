# Two pods that share one card, each held to its part. The chart needs --set sharing.mode=fractional.
#
#   kubectl apply -f examples/fractional.yaml
#   kubectl wait --for=jsonpath='{.status.phase}'=Succeeded --timeout=2m pod/small pod/large
#   kubectl logs small; kubectl logs large
apiVersion: v1
kind: Pod
metadata:
  name: small
spec:
  restartPolicy: Never
  containers:
    - name: main
      # Any glibc image will do: nvidia-smi comes from the node.
      image: docker.io/library/debian:stable-slim
      command: [nvidia-smi, "--query-gpu=uuid,memory.total", --format=csv]
      resources:
        limits:
          nvidia.com/gpumem: 3000 # MiB
          nvidia.com/gpucores: 25 # at least this percent of the GPU's time
---
apiVersion: v1
kind: Pod
metadata:
  name: large
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [nvidia-smi, "--query-gpu=uuid,memory.total", --format=csv]
      env:
        # Makes gpucores a cap, even while the GPU is otherwise idle.
        - {name: GPU_CORE_UTILIZATION_POLICY, value: force}
      resources:
        limits:
          nvidia.com/gpumem: 8Gi
          nvidia.com/gpucores: 50
