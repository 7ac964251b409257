{{/* There is one gpudeck in a cluster, so its objects have fixed names. */}}
{{- define "gpudeck.labels" -}}
app.kubernetes.io/name: gpudeck
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gpudeck.settings" -}}
{{- if and (not .Values.webhook) (or (eq .Values.delivery "env") .Values.hideCards) }}
{{- fail "with no webhook, delivery must be device-plugin and hideCards false" }}
{{- else if and (not .Values.webhook) (eq (toString .Values.enforcement) "limiter") }}
{{- fail "the limiter reaches pods through the webhook, so it needs that" }}
{{- else if and (not .Values.webhook) .Values.toleratedTaints }}
{{- fail "toleratedTaints reach pods through the webhook, so they need that" }}
{{- else if and (not .Values.webhook) .Values.resourceAliases }}
{{- fail "resourceAliases are translated by the webhook, so they need that" }}
{{- end -}}
{{ pick .Values "dialects" "gpushareUnit" "volcanoMemoryFactor" "hamiMemoryFactor" "resourceAliases" "nodePolicy" "cardPolicy" "takeNvidiaGpu" "takeVolcanoGangs" "takePodGroups" "gangTimeoutSeconds" "reserveAfterSeconds" "delivery" "deviceListStrategy" "webhook" "gpushareRoutes" "schedulerName" "runtimeClassName" "toleratedTaints" "hideCards" "lostCardPolicy" "preemption" "teamless" "disruptionBudgets" "enforcement" "driverLimit" "overSharePolicy" "unenforcedNamespaces" "nodeSelector" "namespaceSelector" | toJson }}
{{- end }}

{{/* The scheduler's ports as JSON. Under --reuse-values, an earlier release's values lack them. */}}
{{- define "gpudeck.ports" -}}
{{ merge (dict) (.Values.scheduler.ports | default dict) (dict "webhook" 8443 "status" 8080 "extender" 8765 "kubeScheduler" 10259) | toJson }}
{{- end }}

{{/* The resource names of the accepted dialects, as a JSON list. */}}
{{- define "gpudeck.resources" -}}
{{- $byDialect := dict
  "native" (list "gpudeck.io/memory" "gpudeck.io/memory-percent" "gpudeck.io/gpu" "gpudeck.io/compute")
  "gpushare" (list "aliyun.com/gpu-mem" "aliyun.com/gpu-count")
  "volcano" (list "volcano.sh/gpu-memory" "volcano.sh/gpu-number")
  "hami" (list "nvidia.com/gpu" "nvidia.com/gpumem" "nvidia.com/gpumem-percentage" "nvidia.com/gpucores" "nvidia.com/priority")
  "vgpu" (list "volcano.sh/vgpu-number" "volcano.sh/vgpu-memory" "volcano.sh/vgpu-memory-percentage" "volcano.sh/vgpu-cores") }}
{{- $aliases := .Values.resourceAliases | default dict }}
{{- $names := list }}
{{- range prepend .Values.dialects "native" | uniq }}
{{- $usual := get $byDialect . }}
{{- range concat $usual (keys $aliases | sortAlpha) | uniq }}
{{- if has (get $aliases . | default .) $usual }}
{{- $names = append $names . }}
{{- end }}
{{- end }}
{{- end }}
{{- if not (hasKey $aliases "nvidia.com/gpu") }}
{{- $names = concat (without $names "nvidia.com/gpu") (ternary (list "nvidia.com/gpu") (list) .Values.takeNvidiaGpu) }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/* The resources that no pod gets past a kubelet with, unless some plugin serves it. */}}
{{- define "gpudeck.pluginResources" -}}
{{- $names := list "aliyun.com/gpu-mem" "volcano.sh/gpu-memory" "volcano.sh/gpu-number" "nvidia.com/gpu" "nvidia.com/gpu.shared" "volcano.sh/vgpu-number" }}
{{- range $alias, $usual := .Values.resourceAliases }}
{{- if has $usual (list "nvidia.com/gpu" "volcano.sh/vgpu-number") }}
{{- $names = append $names $alias }}
{{- end }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{- define "gpudeck.trustedNamespaces" -}}
{{ concat (list .Release.Namespace "kube-system") .Values.trustedNamespaces | uniq | toJson }}
{{- end }}
