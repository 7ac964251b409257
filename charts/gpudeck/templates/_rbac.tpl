{{/*
A role and its binding to one of gpudeck's service accounts.
Takes root, kind (Role or ClusterRole), account, and either rules or the name of an existing role.
It may take annotations, and another namespace with a suffix for the role's name.
*/}}
{{- define "gpudeck.allow" -}}
{{- $namespace := .namespace | default .root.Release.Namespace }}
{{- $name := .existing | default .suffix | default "" | replace "system:" "" | printf "%s-%s" .account | trimSuffix "-" }}
{{- if .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  name: {{ $name }}
  {{- if eq .kind "Role" }}
  namespace: {{ $namespace | quote }}
  {{- end }}
  labels: {{- include "gpudeck.labels" .root | nindent 4 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
rules: {{- .rules | nindent 2 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq .kind "Role" }}
  namespace: {{ $namespace | quote }}
  {{- end }}
  labels: {{- include "gpudeck.labels" .root | nindent 4 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ .existing | default $name | quote }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ .root.Release.Namespace | quote }}, name: {{ .account }}}
{{- end }}

{{- define "gpudeck.account" -}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .account }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels: {{- include "gpudeck.labels" .root | nindent 4 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}
