{{- /* The pods that the leader creates: probes, and placeholders for an autoscaler. */}}
{{- if include "gpudeck.probesNodes" . }}
# It has no rights. It only brings the secrets for pulling gpudeck's image.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpudeck-probe
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpudeck.labels" . | nindent 4 }}
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpudeck-probe
  labels: {{- include "gpudeck.labels" . | nindent 4 }}
description: For gpudeck's probes, which give way to every other pod.
value: -1000000
preemptionPolicy: Never
{{- end }}

{{- if or .Values.nodeShapes (include "gpudeck.probesNodes" .) }}
{{- $rules := `- {apiGroups: [""], resources: [pods], verbs: [create]}` }}
{{ include "gpudeck.allow" (dict "root" . "account" "gpudeck-scheduler" "kind" "Role" "rules" $rules "suffix" "own-pods") }}

{{- /* The scheduler may also bind pods, so it must not create one that could reach anything. */}}
{{ include "gpudeck.policy" (dict "root" . "name" "gpudeck-own-pods") }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/binding, bindings]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: is-gpudecks-scheduler-at-home
      expression: |-
        request.namespace == {{ .Release.Namespace | quote }} &&
        request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:gpudeck-scheduler"
  variables:
    - name: isPlaceholder
      expression: object.metadata.name.startsWith("gpudeck-placeholder-")
    - name: spec
      expression: dyn(object).spec
  validations:
    - expression: |-
        request.kind.kind == "Binding"
          ? !variables.isPlaceholder
          : variables.isPlaceholder
            ? variables.spec.schedulerName == "gpudeck-placeholder" && !has(variables.spec.nodeName)
            : variables.spec.serviceAccountName == "gpudeck-probe"
      message: gpudeck's scheduler creates only placeholders and probes, and never binds a placeholder
    - expression: |-
        request.kind.kind == "Binding" || variables.isPlaceholder ||
        !has(variables.spec.hostPID) && !has(variables.spec.hostIPC) && !has(variables.spec.hostNetwork) &&
        !has(variables.spec.initContainers) && size(variables.spec.containers) == 1 &&
        variables.spec.?volumes.orValue([]).all(volume, has(volume.projected) && volume.projected.sources.all(source, !has(source.secret))) &&
        variables.spec.containers.all(c,
          c.command in [["gpudeck-probe", "limiter"], ["gpudeck-probe", "driver"]] && !has(c.envFrom) &&
          c.env.all(e, !has(e.valueFrom) || has(e.valueFrom.fieldRef)) &&
          c.securityContext.allowPrivilegeEscalation == false && !has(c.securityContext.capabilities.add))
      message: a probe runs only gpudeck-probe, with no privileges, no Secret and nothing of the host's
{{- end }}
