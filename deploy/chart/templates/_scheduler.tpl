{{- define "aliquot.shareResources" -}}
["nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores", "nvidia.com/priority"]
{{- end }}

{{- define "aliquot.schedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  leaderElect: true
  resourceName: aliquot-scheduler
  resourceNamespace: {{ .Release.Namespace | quote }}
clientConnection: {qps: 500, burst: 1000}
percentageOfNodesToScore: {{ .Values.scheduler.percentageOfNodesToScore }}
podMaxBackoffSeconds: 4
profiles:
  - schedulerName: aliquot-scheduler
    plugins:
      score:
        # These would scatter the pods that the extender packs. What a pod itself prefers still counts.
        disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}, {name: ImageLocality}]
    pluginConfig:
      - name: PodTopologySpread
        args: {defaultingType: List, defaultConstraints: []}
      - name: InterPodAffinity
        args: {ignorePreferredTermsOfExistingPods: true}
extenders:
  - urlPrefix: http://127.0.0.1:8081
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    bindVerb: bind
    weight: 1
    nodeCacheCapable: true
    httpTimeout: 40s
    managedResources:
      - {name: nvidia.com/gpu}
      {{- range include "aliquot.shareResources" . | fromJsonArray }}
      - {name: {{ . }}, ignoredByScheduler: true}
      {{- end }}
{{- end }}

{{- define "aliquot.schedulerContainer" -}}
- name: scheduler
  {{- /* Managed clusters add to the version, as in v1.34.1-eks-1a2b3c, and --kube-version may leave out the patch. */}}
  {{- $version := semver .Capabilities.KubeVersion.Version }}
  {{- $tag := printf "v%d.%d.%d" $version.Major $version.Minor $version.Patch }}
  {{- include "aliquot.imageFields" (list . .Values.scheduler.image $tag) | nindent 2 }}
  command:
    - kube-scheduler
    - --config=/etc/aliquot/scheduler.yaml
    - --secure-port=0
    {{- /* A scheduler that has dropped or locked one of these would not start, so only known versions get them. */}}
    {{- $tag = regexFind `^v1\.\d+\.` (toString .Values.scheduler.image.tag) | default $tag }}
    {{- if regexMatch `^v1\.3[1-6]\.` $tag }}
    # Nothing else retries a pod that lacks CPU once the extender would let it evict for that.
    - --pod-max-in-unschedulable-pods-duration=30s
    {{- end }}
    {{- if regexMatch `^v1\.3[3-6]\.` $tag }}
    # This strands a pod whose victim ends at that very moment (kubernetes/kubernetes#141694).
    - --feature-gates=SchedulerAsyncPreemption=false
    {{- end }}
  # This probes the controller. Without one the scheduler can place nothing, and should give up its lease.
  livenessProbe:
    httpGet: {path: /healthz, port: 8080}
    periodSeconds: 15
    timeoutSeconds: 10
    failureThreshold: 4
  resources: {{ toJson .Values.scheduler.resources }}
  securityContext: {{- include "aliquot.restricted" . | nindent 4 }}
  volumeMounts:
    - {name: scheduler-config, mountPath: /etc/aliquot, readOnly: true}
{{- end }}

{{/* Takes a CEL test of `name`, and gives a test of whether the pod asks for such a resource. */}}
{{- define "aliquot.asksFor" -}}
(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c, c.?resources.?limits.orValue({}).exists(name, {{ . }}) || c.?resources.?requests.orValue({}).exists(name, {{ . }}))
{{- end }}
