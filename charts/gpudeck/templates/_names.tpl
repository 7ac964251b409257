{{/* There is one gpudeck in a cluster, so its objects have fixed names. */}}
{{- define "gpudeck.labels" -}}
app.kubernetes.io/name: gpudeck
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gpudeck.settings" -}}
{{- if and (not .Values.webhook) (or (ne .Values.delivery "device-plugin") (eq (toString .Values.hideCards) "true")) }}
{{- fail "with no webhook, delivery must be device-plugin and hideCards false" }}
{{- else if and (not .Values.webhook) (eq (toString .Values.enforcement) "limiter") }}
{{- fail "the limiter reaches pods through the webhook, so it needs that" }}
{{- else if and (not .Values.webhook) .Values.toleratedTaints }}
{{- fail "toleratedTaints reach pods through the webhook, so they need that" }}
{{- else if and (not .Values.webhook) .Values.resourceAliases }}
{{- fail "resourceAliases are translated by the webhook, so they need that" }}
{{- else if and (not .Values.webhook) .Values.deviceClasses }}
{{- fail "claims are translated by the webhook, so deviceClasses need that" }}
{{- else if and (not .Values.webhook) (or .Values.takeCpuPods .Values.sampleNodes) }}
{{- fail "takeCpuPods and sampleNodes route pods by the webhook, so need that" }}
{{- else if and (eq .Values.delivery "dra") (semverCompare "<1.34.0-0" .Capabilities.KubeVersion.Version) }}
{{- fail (printf "delivery dra needs DRA, which came with Kubernetes 1.34, and this cluster has %s" .Capabilities.KubeVersion.Version) }}
{{- else if and (eq .Values.delivery "dra") .Values.driverLimit }}
{{- fail "driverLimit needs NVIDIA's runtime, which delivery dra goes without" }}
{{- else if and .Values.deviceClasses (semverCompare "<1.34.0-0" .Capabilities.KubeVersion.Version) }}
{{- fail (printf "deviceClasses need DRA, which came with Kubernetes 1.34, and this cluster has %s" .Capabilities.KubeVersion.Version) }}
{{- end -}}
{{ pick .Values "dialects" "gpushareUnit" "volcanoMemoryFactor" "hamiMemoryFactor" "resourceAliases" "deviceClasses" "nodePolicy" "cardPolicy" "takeNvidiaGpu" "takeVolcanoGangs" "takePodGroups" "takeCpuPods" "sampleNodes" "gangTimeoutSeconds" "reserveAfterSeconds" "delivery" "deviceListStrategy" "webhook" "gpushareRoutes" "schedulerName" "runtimeClassName" "toleratedTaints" "hideCards" "lostCardPolicy" "preemption" "teamless" "disruptionBudgets" "enforcement" "driverLimit" "overSharePolicy" "unenforcedNamespaces" "nodeSelector" "namespaceSelector" "nodeShapes" "nodeTimeoutSeconds" | toJson }}
{{- end }}

{{/* How pods that ask for no card are kept from seeing any: "always", "best-effort" or "". */}}
{{- define "gpudeck.hiding" -}}
{{- $setting := ternary .Values.hideCards "auto" (hasKey .Values "hideCards") | toString }}
{{- if eq $setting "true" }}always
{{- else if and (eq $setting "auto") (not .Values.runtimeClassName) (eq .Values.deviceListStrategy "envvar") }}best-effort
{{- end }}
{{- end }}

{{/* Not empty if the leader runs probe pods. */}}
{{- define "gpudeck.probesNodes" -}}
{{- if and .Values.webhook (eq (.Values.enforcement | default "auto") "auto") }}true{{ end }}
{{- end }}

{{/* The names of its kube-scheduler's profiles, as a JSON list. */}}
{{- define "gpudeck.profiles" -}}
{{ list .Values.schedulerName (print .Values.schedulerName "-sampled") (print .Values.schedulerName "-cpu") | toJson }}
{{- end }}

{{/* The scheduler's ports as JSON. Under --reuse-values, an earlier release's values lack them. */}}
{{- define "gpudeck.ports" -}}
{{ merge (dict) (.Values.scheduler.ports | default dict) (dict "webhook" 8443 "status" 8080 "extender" 8765 "kubeScheduler" 10259) | toJson }}
{{- end }}

{{/* The resource names of the accepted dialects, as a JSON list. */}}
{{- define "gpudeck.resources" -}}
{{- $slices := list }}
{{- range splitList " " "1g.6gb 2g.12gb 4g.24gb 1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb 1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb 7g.94gb 3g.48gb 4g.48gb 7g.96gb 1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb 1g.23gb 1g.45gb 2g.45gb 3g.90gb 4g.90gb 7g.180gb" }}
{{- $slices = append $slices (print "nvidia.com/mig-" .) }}
{{- end }}
{{- $byDialect := dict
  "mig" $slices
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
