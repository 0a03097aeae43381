# Three ways to time-slice, as a ConfigMap in the release's namespace. Name it once, then label each node:
#
#   kubectl apply -n aliquot -f examples/time-slicing.yaml
#   kubectl patch clusterpolicy gpu-cluster-policy --type merge \
#     -p '{"spec": {"devicePlugin": {"config": {"name": "time-slicing"}}}}'
#   kubectl label node node-1 --overwrite nvidia.com/device-plugin.config=four-enforced
#
# Once `aliquot status` shows the replicas, run vector-add.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: time-slicing
data:
  # Four pods per GPU, with nothing to keep one from taking all of its memory.
  four: |
    version: v1
    sharing:
      timeSlicing:
        resources:
          - name: nvidia.com/gpu
            replicas: 4
  # Each pod is held to a quarter of the memory and an equal turn.
  four-enforced: |
    version: v1
    sharing:
      timeSlicing:
        resources:
          - name: nvidia.com/gpu
            replicas: 4
            enforce: true
  # GPU 0 becomes eight nvidia.com/gpu.shared, and the others stay whole.
  first-shared: |
    version: v1
    sharing:
      timeSlicing:
        renameByDefault: true
        resources:
          - name: nvidia.com/gpu
            replicas: 8
            devices: [0]
