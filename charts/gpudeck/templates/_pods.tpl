{{- define "gpudeck.selector" -}}
{app.kubernetes.io/name: gpudeck, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{/* A tag may be a digest. */}}
{{- define "gpudeck.imageName" -}}
{{ printf "%s%s%s" .repository (hasPrefix "sha256:" .tag | ternary "@" ":") .tag | quote }}
{{- end }}

{{/* What every container has. Takes root and image. */}}
{{- define "gpudeck.container" -}}
image: {{ include "gpudeck.imageName" (dict "repository" .image.repository "tag" (.image.tag | default .defaultTag | default .root.Chart.AppVersion)) }}
imagePullPolicy: {{ .root.Values.imagePullPolicy }}
securityContext:
  allowPrivilegeEscalation: {{ not (empty .capability) }}
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]{{ with .capability }}, add: [{{ . }}]{{ end }}}
  {{- if .asRoot }}
  runAsNonRoot: false
  runAsUser: 0
  {{- end }}
{{- end }}

{{/* What every pod has. Takes root, account, and the values of its component. */}}
{{- define "gpudeck.pod" -}}
serviceAccountName: {{ .account }}
imagePullSecrets: {{ toJson .root.Values.imagePullSecrets }}
tolerations: {{ toJson .values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes root and component. The servers read their settings once, so a change restarts them. */}}
{{- define "gpudeck.podMetadata" -}}
labels:
  {{- include "gpudeck.labels" .root | nindent 2 }}
  app.kubernetes.io/component: {{ .component }}
annotations:
  checksum/settings: {{ include (print .root.Template.BasePath "/settings.yaml") .root | sha256sum }}
  prometheus.io/scrape: "true"
  prometheus.io/port: "8080"
{{- end }}

{{- define "gpudeck.probes" -}}
startupProbe: {httpGet: {port: status, path: /healthz}, periodSeconds: 1, failureThreshold: 120}
livenessProbe: {httpGet: {port: status, path: /healthz}, periodSeconds: 10, timeoutSeconds: 5}
readinessProbe: {httpGet: {port: status, path: /readyz}, periodSeconds: 2, timeoutSeconds: 5}
{{- end }}
