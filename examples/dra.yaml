# Two pods that share one card through claims, each held to its part. It needs a node labelled
# aliquot.dev/dra=true, and the feature gate DRAConsumableCapacity, which is on from Kubernetes 1.36.
#
#   kubectl apply -f examples/dra.yaml
#   kubectl wait --for=jsonpath='{.status.phase}'=Succeeded --timeout=2m pod/small pod/large
#   kubectl logs small; kubectl logs large
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: small-share
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests:
                memory: 3000Mi
                compute: "25" # at most this percent of the GPU's time
---
apiVersion: v1
kind: Pod
metadata:
  name: small
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: share, resourceClaimTemplateName: small-share}
  containers:
    - name: main
      # Any glibc image will do: nvidia-smi comes from the node.
      image: docker.io/library/debian:stable-slim
      command: [nvidia-smi, "--query-gpu=uuid,memory.total", --format=csv]
      resources:
        claims: [{name: share}]
---
# Every container that names this claim draws on the same 8 GiB, in whichever pod.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: large-share
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
          capacity:
            requests: {memory: 8Gi, compute: "50"}
    config:
      - opaque:
          driver: gpu.nvidia.com
          parameters:
            apiVersion: aliquot.dev/v1alpha1
            kind: ShareConfig
            burst: true # it may use more time while the GPU is otherwise idle
            priority: high
---
apiVersion: v1
kind: Pod
metadata:
  name: large
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: share, resourceClaimName: large-share}
  containers:
    - name: main
      image: docker.io/library/debian:stable-slim
      command: [nvidia-smi, "--query-gpu=uuid,memory.total", --format=csv]
      resources:
        claims: [{name: share}]
