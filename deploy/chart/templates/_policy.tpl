{{/* The device-plugin configs that the chart itself writes, by key, as JSON. */}}
{{- define "aliquot.configs" -}}
{{- $configs := dict }}
{{- range $key, $config := .Values.config.map }}
  {{- $_ := set $configs $key (kindIs "string" $config | ternary $config (toYaml $config)) }}
{{- end }}
{{- with .Values.sharing }}
  {{- if and .enforce (ne .mode "timeSlicing") }}
    {{- fail "sharing.enforce goes with sharing.mode=timeSlicing; fractional shares and MPS slices are always enforced" }}
  {{- end }}
  {{- if ne .mode "whole" }}
    {{- if or $.Values.config.name $.Values.config.default (hasKey $configs "default") }}
      {{- fail "sharing.mode makes the default config: drop it, or drop config.name, config.default and config.map.default" }}
    {{- end }}
    {{- if and (eq .mode "mps") (gt (int .replicas) 48) }}{{ fail "MPS serves 48 clients on a GPU: lower sharing.replicas" }}{{ end }}
    {{- $resource := dict "name" "nvidia.com/gpu" "replicas" (int .replicas) }}
    {{- if .enforce }}{{ $_ := set $resource "enforce" true }}{{ end }}
    {{- $_ := set $configs "default" (dict "version" "v1" "sharing" (dict .mode (dict "resources" (list $resource))) | toYaml) }}
  {{- end }}
{{- end }}
{{- if and $configs .Values.config.name }}
  {{- fail "config.name is a ConfigMap of your own, and config.map makes one: set only one of them" }}
{{- end }}
{{- if and $configs .Values.config.default (not (hasKey $configs .Values.config.default)) }}
  {{- fail (printf "config.default is %q, but config.map has only: %s" .Values.config.default (keys $configs | sortAlpha | join ", ")) }}
{{- end }}
{{- toJson $configs }}
{{- end }}

{{/* The spec of the chart's ClusterPolicy, as JSON. */}}
{{- define "aliquot.policySpec" -}}
{{- $configs := include "aliquot.configs" . | fromJson }}
{{- $name := $configs | empty | ternary .Values.config.name "aliquot-config" }}
{{- $default := .Values.config.default | default (hasKey $configs "default" | ternary "default" "") }}
{{- $ours := dict "devicePlugin" (dict "config" (dict "name" $name "default" $default)) }}
{{- mergeOverwrite $ours (deepCopy .Values.clusterPolicy.spec) | toJson }}
{{- end }}

{{/* Not empty if the cluster's ClusterPolicy kind is another operator's. */}}
{{- define "aliquot.foreignPolicyKind" -}}
{{- range list "clusterpolicies.nvidia.com" "nvidiadrivers.nvidia.com" }}
  {{- with lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" . }}
    {{- if ne (dig "metadata" "labels" "aliquot.dev/owned" "" .) "true" }}yes{{ end }}
  {{- end }}
{{- end }}
{{- end }}
