# Written by deploy/generate_crds.py. Change the model, then run `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.aliquot.dev
  labels:
    aliquot.dev/owned: 'true'
spec:
  group: aliquot.dev
  scope: Cluster
  names:
    kind: GPUNode
    plural: gpunodes
    singular: gpunode
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: boolean
      jsonPath: .status.ready
    - name: Driver
      type: string
      jsonPath: .status.driverVersion
    - name: Summary
      type: string
      jsonPath: .status.summary
    - name: Config
      type: string
      jsonPath: .status.config.key
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        properties:
          status:
            description: A node's GPUs, their health, and whether the node is ready for GPU pods.
            type: object
            properties:
              version:
                type: integer
              ready:
                type: boolean
              summary:
                type: string
              driverVersion:
                type: string
              cudaVersion:
                type: string
              gpus:
                type: array
                items:
                  description: One GPU or MIG device, and how it is offered.
                  type: object
                  properties:
                    uuid:
                      type: string
                    index:
                      type: integer
                    migIndex:
                      type: integer
                    migEnabled:
                      type: boolean
                    model:
                      type: string
                    healthy:
                      type: boolean
                    offer:
                      description: How a GPU is offered to pods.
                      enum:
                      - dra
                      - fractional
                      - mps
                      - none
                      - timeSlicing
                      - whole
                      type: string
                    resource:
                      type: string
                    replicas:
                      type: integer
                    slices:
                      type: array
                      items:
                        description: MPS slices of one size.
                        type: object
                        properties:
                          resource:
                            type: string
                          count:
                            type: integer
                          memoryMiB:
                            type: integer
                        required:
                        - resource
                        - count
                    memoryMiB:
                      type: integer
                    ungrantedMiB:
                      type: integer
                    setAsideMiB:
                      type: integer
                    numaNode:
                      type: integer
                    pciAddress:
                      type: string
                    problem:
                      type: string
                    affectedPods:
                      type: array
                      items:
                        type: string
                    broken:
                      type: boolean
                    evict:
                      type: array
                      items:
                        type: string
                    device:
                      type: string
                    links:
                      type: object
                      additionalProperties:
                        type: integer
                  required:
                  - uuid
                  - index
                  - model
                  - healthy
                  - offer
                  - resource
                  - replicas
              vmDevices:
                type: array
                items:
                  description: A GPU that is bound to vfio-pci, or a vGPU.
                  type: object
                  properties:
                    id:
                      type: string
                    resource:
                      type: string
                    pciAddress:
                      type: string
                    problem:
                      type: string
                  required:
                  - id
                  - resource
                  - pciAddress
              mig:
                description: How far the node is with the MIG layout that it was asked for.
                type: object
                properties:
                  config:
                    type: string
                  state:
                    description: The values of the label `nvidia.com/mig.config.state`.
                    enum:
                    - failed
                    - pending
                    - success
                    type: string
                  message:
                    type: string
                  rebootRequired:
                    type: boolean
                required:
                - config
                - state
              stages:
                type: array
                items:
                  description: One step on the way to ready. Stages after a failed one are waiting.
                  type: object
                  properties:
                    name:
                      type: string
                    state:
                      description: A stage that waits may pass by itself. One that has failed names a remedy.
                      enum:
                      - failed
                      - passed
                      - waiting
                      type: string
                    message:
                      type: string
                    remedy:
                      type: string
                  required:
                  - name
                  - state
              config:
                description: The device-plugin config that the node follows. Without one, GPUs are offered whole.
                type: object
                properties:
                  configMap:
                    type: string
                  key:
                    type: string
                  error:
                    type: string
                  warnings:
                    type: array
                    items:
                      type: string
              notes:
                type: array
                items:
                  type: string
              evict:
                type: array
                items:
                  type: string
              resizes:
                type: object
                additionalProperties:
                  type: string
              claimUsers:
                type: object
                additionalProperties:
                  type: array
                  items:
                    type: string
            required:
            - ready
