# Three pods for the `by-size` config of mps.yaml. Each takes memory until it is refused, and keeps it.
# The third waits, since its card has no room for a second slice of 8 GiB, and runs once the second has gone.
# A log is empty until its pod has been refused, which takes a moment.
#
#   kubectl apply -f examples/mps-pods.yaml
#   kubectl wait --for=condition=Ready --timeout=2m pod/a pod/b
#   kubectl logs a; kubectl logs b
#   kubectl delete pod b
#   kubectl wait --for=condition=Ready --timeout=2m pod/c
#   kubectl logs c
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Pod
    metadata: {name: a}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
        - &greedy
          name: main
          image: docker.io/library/python:3.12-slim
          resources: {limits: {nvidia.com/gpu-4gb: 1}}
          command:
            - python3
            - -c
            - |
              import time
              from ctypes import CDLL, byref, c_size_t, c_void_p
              cuda, context, taken = CDLL("libcuda.so.1"), c_void_p(), 0
              assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
              cuda.cuCtxSetCurrent(context)
              while cuda.cuMemAlloc_v2(byref(c_void_p()), c_size_t(1 << 30)) == 0:
                  taken += 1
              print(f"refused after {taken} GiB", flush=True)
              while cuda.cuCtxSynchronize() == 0:
                  time.sleep(1)
              raise SystemExit("the GPU no longer answers")
  - apiVersion: v1
    kind: Pod
    metadata: {name: b}
    spec: &large
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
        - <<: *greedy
          resources: {limits: {nvidia.com/gpu-8gb: 1}}
  - apiVersion: v1
    kind: Pod
    metadata: {name: c}
    spec: *large
