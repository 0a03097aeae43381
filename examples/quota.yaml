# At most 24 GiB of GPU memory and one and a half GPUs' time for a namespace, summed over all its GPUs.
#
#   kubectl apply -f examples/quota.yaml
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpu-shares
spec:
  hard:
    limits.nvidia.com/gpumem: 24Gi
    limits.nvidia.com/gpucores: 150
