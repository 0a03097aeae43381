apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: aliquot-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "aliquot.selector" "agent" | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- include "aliquot.selector" "agent" | nindent 8 }}
      annotations: {{ toJson .Values.agent.podAnnotations }}
    spec:
      serviceAccountName: aliquot-agent
      {{- include "aliquot.pullSecrets" . | nindent 6 }}
      {{- include "aliquot.placement" .Values.agent | nindent 6 }}
      # NVML names processes by their PIDs on the host.
      hostPID: true
      # It holds new pods back before it stops, and serves those that are on their way.
      terminationGracePeriodSeconds: 30
      containers:
        - name: agent
          {{- include "aliquot.image" . | nindent 10 }}
          command: [aliquot, agent]
          env:
            {{- include "aliquot.env" . | nindent 12 }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Otherwise each of gRPC's threads keeps a heap of its own.
            - name: MALLOC_ARENA_MAX
              value: "1"
            # A compiled parser for a few probes and scrapes, and columns in tracebacks, would take 1 MiB.
            - {name: AIOHTTP_NO_EXTENSIONS, value: "1"}
            - {name: PYTHONNODEBUGRANGES, value: "1"}
            - name: ALIQUOT_HOST_ROOT
              value: /host
            # For `aliquot top` and `aliquot metrics` in this pod.
            - name: ALIQUOT_AGENT
              value: http://127.0.0.1:9400
            - name: ALIQUOT_KUBELET_DIR
              value: {{ .Values.agent.kubeletDir | quote }}
            {{- if kindIs "bool" .Values.agent.evictOnExcess }}
            - name: ALIQUOT_EVICT_ON_EXCESS
              value: {{ .Values.agent.evictOnExcess | quote }}
            {{- end }}
            - name: ALIQUOT_MPS_EXCLUSIVE
              value: {{ .Values.mps.exclusive | quote }}
            - name: ALIQUOT_MPS_REVISION
              value: {{ include "aliquot.mpsRevision" . | quote }}
            - name: ALIQUOT_QUIET_SECONDS
              value: {{ .Values.agent.quietSeconds | quote }}
            - name: ALIQUOT_IGNORE_XIDS
              value: {{ join "," .Values.agent.ignoreXids | quote }}
            # For `aliquot top` in this container.
            - name: ALIQUOT_STATE_DIR
              value: /host/run/aliquot/pods/state
            {{- with .Values.agent.driverRoot }}
            - name: ALIQUOT_DRIVER_ROOT
              value: {{ quote . }}
            {{- end }}
            {{- with .Values.agent.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: gpu-metrics, containerPort: 9400}
          # The kubelet starts the other probes the moment that this one passes.
          startupProbe:
            httpGet: {path: /readyz, port: gpu-metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 900
          # A kubelet that is younger than the period waits a random part of it before the first probe.
          readinessProbe:
            httpGet: {path: /readyz, port: gpu-metrics}
            periodSeconds: 5
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: gpu-metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{ toJson .Values.agent.resources }}
          securityContext: {{- include "aliquot.privileged" . | nindent 12 }}
          volumeMounts:
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: host
          hostPath: {path: /}
        - name: tmp
          emptyDir: {}
