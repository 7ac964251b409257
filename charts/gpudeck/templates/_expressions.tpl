{{/* CEL expressions about the pod `object`. */}}

{{- define "gpudeck.cel.containers" -}}
(object.spec.containers + object.spec.?initContainers.orValue([]))
{{- end }}

{{- define "gpudeck.cel.annotations" -}}
object.metadata.?annotations.orValue({})
{{- end }}

{{/* A misspelt gpudeck.io/ resource counts, so that the webhook can say what was meant. */}}
{{- define "gpudeck.cel.namesResource" -}}
{{ include "gpudeck.cel.containers" . }}.exists(c, c.?resources.?limits.orValue({}).exists(name, name.startsWith("gpudeck.io/") || name in {{ include "gpudeck.resources" . }}))
{{- end }}

{{/* A copied grant or a misspelt key. A pod that is valid as it stands has neither. */}}
{{- define "gpudeck.cel.hasStrayAnnotation" -}}
{{ include "gpudeck.cel.annotations" . }}.exists(key, key.startsWith("env.gpudeck.io/") || key.lowerAscii().startsWith("gpudeck.io/") && !(key.substring(11) in ["models", "not-models", "prefer-models", "cards", "not-cards", "split", "same-card", "policy"]))
{{- end }}

{{- define "gpudeck.cel.staysWithVolcano" -}}
{{- if .Values.takeVolcanoGangs -}}
false
{{- else -}}
{{ include "gpudeck.cel.annotations" . }}.exists(key, key in ["scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name", "scheduling.volcano.sh/queue-name", "volcano.sh/queue-name"])
{{- end }}
{{- end }}

{{/* A kubelet never runs a mirror pod. It only shows a static one. */}}
{{- define "gpudeck.cel.isMirror" -}}
("kubernetes.io/config.mirror" in {{ include "gpudeck.cel.annotations" . }})
{{- end }}
