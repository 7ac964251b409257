{{/* There is one gpudeck in a cluster, so its objects have fixed names. */}}
{{- define "gpudeck.labels" -}}
app.kubernetes.io/name: gpudeck
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gpudeck.settings" -}}
{{ pick .Values "dialects" "gpushareUnit" "volcanoMemoryFactor" "takeVolcanoGangs" "delivery" "schedulerName" "runtimeClassName" "hideCards" "lostCardPolicy" "nodeSelector" "namespaceSelector" | toJson }}
{{- end }}

{{/* The resource names of the accepted dialects, as a JSON list. */}}
{{- define "gpudeck.resources" -}}
{{- $byDialect := dict
  "native" (list "gpudeck.io/memory" "gpudeck.io/memory-percent" "gpudeck.io/gpu" "gpudeck.io/compute")
  "gpushare" (list "aliyun.com/gpu-mem" "aliyun.com/gpu-count")
  "volcano" (list "volcano.sh/gpu-memory" "volcano.sh/gpu-number") }}
{{- $names := list }}
{{- range prepend .Values.dialects "native" | uniq }}
{{- $names = concat $names (get $byDialect .) }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/* Every resource name that stands for a card, of any system, as a JSON list. */}}
{{- define "gpudeck.gpuResources" -}}
{{- $ours := include "gpudeck.resources" (dict "Values" (dict "dialects" (list "gpushare" "volcano"))) | fromJsonArray }}
{{- concat $ours (list "nvidia.com/gpu" "nvidia.com/gpu.shared" "volcano.sh/vgpu-number") | toJson }}
{{- end }}

{{- define "gpudeck.trustedNamespaces" -}}
{{ concat (list .Release.Namespace "kube-system") .Values.trustedNamespaces | uniq | toJson }}
{{- end }}
