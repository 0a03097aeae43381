{{- /* An item is root on every node, so a role that happens to cover all custom resources is not enough. */}}
{{- $crd := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "nodeconfigitems.node.shturval.tech" }}
{{- $ours := or (empty $crd) (eq (dig "metadata" "labels" "aliquot.dev/owned" "" $crd) "true") }}
{{- if and $ours (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy") }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: aliquot-node-config-items
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [node.shturval.tech]
        apiVersions: ["*"]
        resources: [nodeconfigitems]
        operations: [CREATE, UPDATE]
  validations:
    - expression: >-
        (oldObject != null && has(object.spec) && has(oldObject.spec) && object.spec == oldObject.spec) ||
        authorizer.group('*').resource('*').check('*').allowed()
      message: a NodeConfigItem runs as root on the nodes, so only a cluster admin may write one
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: aliquot-node-config-items
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  policyName: aliquot-node-config-items
  validationActions: [Deny]
{{- end }}
