{{- if eq .Values.delivery "dra" }}
# No device matches, so only gpudeck's leader allocates claims of this class.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: grant.gpudeck.io
  labels: {{- include "gpudeck.labels" . | nindent 4 }}
spec:
  selectors:
    - cel: {expression: "false"}

{{- /* The kubelet would give a second pod the cards of a prepared claim, without asking again. */}}
{{ include "gpudeck.policy" (dict "root" . "name" "gpudeck-claims") }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourceclaims/status]
  validations:
    - expression: |-
        object.status.?allocation.?devices.?results.orValue([]).all(result,
          result.driver != "gpudeck.io" ||
          object.status.?reservedFor.orValue([]).all(pod, pod.uid == result.device))
      message: a claim of gpudeck's is only for the pod that it was made for
{{- end }}
