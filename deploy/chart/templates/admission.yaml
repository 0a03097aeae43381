{{- if .Values.scheduler.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: aliquot-webhook
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  selector: {{- include "aliquot.selector" "controller" | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: aliquot-webhook
  labels: {{- include "aliquot.labels" . | nindent 4 }}
{{- $names := concat (include "aliquot.shareResources" . | fromJsonArray) (keys .Values.scheduler.resourceAliases | sortAlpha) }}
{{- $share := include "aliquot.asksFor" (printf "name in %s || name.matches('^nvidia[.]com/gpu-[0-9]+gb$')" (toJson $names)) }}
{{- $bare := printf "%s && !%s" (include "aliquot.asksFor" "name == 'nvidia.com/gpu'") $share }}
# While the controller is away, a pod with a share is refused, as it needs the webhook's edits. One that
# asks for nvidia.com/gpu alone goes on to the default scheduler. No other pod comes here.
webhooks:
  {{- range list (list "shares" "Fail" 10 $share) (list "gpus" "Ignore" 3 $bare) }}
  - name: {{ index . 0 }}.aliquot.dev
    failurePolicy: {{ index . 1 }}
    timeoutSeconds: {{ index . 2 }}
    matchConditions:
      - name: asks-for-{{ index . 0 }}
        expression: {{ index . 3 | quote }}
    admissionReviewVersions: [v1]
    sideEffects: None
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: aliquot-webhook, namespace: {{ $.Release.Namespace | quote }}, path: /pods}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    {{- range list "namespaceSelector" "objectSelector" }}
    {{ . }}:
      matchExpressions:
        - {key: hami.io/webhook, operator: NotIn, values: [ignore]}
    {{- end }}
  {{- end }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: aliquot-grants
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      # Annotations can also be set through a pod's status and through a Binding.
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings]
  variables:
    - name: after
      expression: "object.metadata.?annotations.orValue({})"
    - name: before
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
  validations:
    - expression: >-
        variables.after[?'aliquot.dev/grant'] == variables.before[?'aliquot.dev/grant'] ||
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:aliquot-controller'
      reason: Forbidden
      message: "only Aliquot's controller writes the annotation aliquot.dev/grant: leave it as it is, or out of a new pod"
    # HAMi's grants count as ours do. Its scheduler may write them, as may anyone else who can bind any pod.
    - expression: >-
        (variables.after[?'hami.io/vgpu-devices-allocated'] == variables.before[?'hami.io/vgpu-devices-allocated'] &&
         (!('hami.io/vgpu-devices-allocated' in variables.before) ||
          variables.after[?'hami.io/vgpu-node'] == variables.before[?'hami.io/vgpu-node'])) ||
        authorizer.group('').resource('pods').subresource('binding').check('create').allowed()
      reason: Forbidden
      message: "only a scheduler writes the annotations hami.io/vgpu-devices-allocated and hami.io/vgpu-node: leave them as they are, or out of a new pod"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: aliquot-grants
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  policyName: aliquot-grants
  validationActions: [Deny]
