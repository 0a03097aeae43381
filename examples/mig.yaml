# Two MIG layouts for A100s of 40 GB, and a pod on the smallest device. On the development cluster:
#
#   kubectl patch clusterpolicy gpu-cluster-policy --type merge \
#     -p '{"spec": {"mig": {"strategy": "mixed"}, "migManager": {"config": {"name": "mig-layouts"}}}}'
#   kubectl apply -f examples/mig.yaml
#   kubectl label node node-2 --overwrite nvidia.com/mig.config=some-of-each
#   kubectl wait --for=condition=Ready --timeout=2m pod/on-a-mig-device
#   kubectl logs on-a-mig-device
#
# The pod keeps its device, and keeps running, through a change to the other layout:
#
#   kubectl label node node-2 --overwrite nvidia.com/mig.config=small-only
#
# Stock names such as all-1g.5gb, all-balanced and all-disabled need no ConfigMap.
apiVersion: v1
kind: ConfigMap
metadata:
  name: mig-layouts
  namespace: aliquot # the release's
data:
  config.yaml: |
    version: v1
    mig-configs:
      some-of-each:
        - devices: [0]
          mig-enabled: true
          mig-devices:
            1g.5gb: 1
            2g.10gb: 1
            3g.20gb: 1
        - devices: [1]
          mig-enabled: false
      small-only:
        - devices: [0]
          mig-enabled: true
          mig-devices:
            1g.5gb: 7
        - devices: [1]
          mig-enabled: false
---
apiVersion: v1
kind: Pod
metadata:
  name: on-a-mig-device
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/aliquot:dev
      command:
        - python3
        - -c
        - |
          import time
          from aliquot.gpu.cuda import CUDA
          cuda = CUDA()
          cuda.open_context()
          cuda.allocate(1 << 30)
          print("holding 1024 of", cuda.memory_info()[1] >> 20, "MiB", flush=True)
          time.sleep(86400)
      resources:
        limits:
          nvidia.com/mig-1g.5gb: 1
