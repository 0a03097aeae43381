# RBAC cannot say "your own node only". Without this, one node that was broken into could relabel them all.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: aliquot-agent
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [nodes, nodes/status, events]
      - apiGroups: [aliquot.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [gpunodes, gpunodes/status]
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    - name: is-an-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:aliquot-agent"
  variables:
    - name: own
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - name: resource
      expression: request.resource.resource
    - name: both
      expression: "[dyn(object), dyn(oldObject)].filter(each, each != null)"
    - name: after
      expression: variables.both[0]
    - name: before
      expression: variables.both[size(variables.both) - 1]
  validations:
    # A slice in another node's pool would hide that node's devices.
    - expression: >-
        variables.both.all(each,
          variables.resource == "events" ? each.?source.?host.orValue("") in variables.own :
          variables.resource == "resourceslices" ?
            each.spec.?nodeName.orValue("") in variables.own && each.spec.pool.name in variables.own :
          each.metadata.name in variables.own)
      message: an agent may write only the node on which its pod runs
      reason: Forbidden
    # The rest keeps an agent from what Kubernetes denies a kubelet: drawing pods that were meant to stay
    # away, and having its Node deleted so as to register it afresh.
    - expression: >-
        variables.resource != "nodes" ||
        (variables.after.?spec == variables.before.?spec &&
         variables.after.metadata.?ownerReferences == variables.before.metadata.?ownerReferences)
      message: an agent may not change its node's spec or owners
      reason: Forbidden
    - expression: >-
        variables.resource != "nodes" ||
        variables.both.all(each, each.metadata.?labels.orValue({}).all(key,
          !key.matches("(^|[.])kubernetes[.]io/") ||
          key.matches("(^|[.])(feature|profile)[.]node[.]kubernetes[.]io/") ||
          variables.after.metadata.?labels[?key] == variables.before.metadata.?labels[?key]))
      message: an agent may not change the labels that Kubernetes reserves
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: aliquot-agent
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  policyName: aliquot-agent
  validationActions: [Deny]
