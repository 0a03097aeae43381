# A pod that takes one GPU and checks a vector addition on it.
#
#   kubectl create -f examples/vector-add.yaml
#   kubectl wait --for=jsonpath='{.status.phase}'=Succeeded --timeout=2m pod/cuda-vectoradd
#   kubectl logs cuda-vectoradd
#
# The image is the development cluster's. On another cluster, name the one from which you installed Aliquot.
apiVersion: v1
kind: Pod
metadata:
  name: cuda-vectoradd
spec:
  restartPolicy: OnFailure
  containers:
    - name: cuda-vectoradd
      image: localhost/aliquot:dev
      resources:
        limits:
          nvidia.com/gpu: 1
      command:
        - python3
        - -c
        - |
          from array import array
          from ctypes import c_uint32
          from aliquot.gpu.cuda import CUDA
          from aliquot.gpu.kernels import PTX

          count, cuda = 50000, CUDA()
          cuda.open_context()
          print(f"Adding {count} elements on {cuda.device_name()} {cuda.device_uuid()}")
          a, b, total = (cuda.allocate(4 * count) for _ in range(3))
          cuda.write(a, array("f", range(count)).tobytes())
          cuda.write(b, array("f", range(0, 2 * count, 2)).tobytes())
          add = cuda.function(cuda.load_module(PTX), "add")
          cuda.launch(add, a, b, total, c_uint32(count), blocks=-(-count // 256), threads=256)
          cuda.synchronize()
          assert array("f", cuda.read(total, 4 * count)) == array("f", range(0, 3 * count, 3))
          print("Test PASSED")
