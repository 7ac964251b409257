# gpudeck fills in each caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpudeck
  labels: {{- include "gpudeck.labels" . | nindent 4 }}
webhooks:
  - name: pods.gpudeck.io
    clientConfig:
      service: {namespace: {{ .Release.Namespace | quote }}, name: gpudeck, path: /mutate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector: {{ toJson .Values.namespaceSelector }}
    # It fails closed, so it is asked only about GPU pods. Others are created while gpudeck is down.
    matchConditions:
      - name: concerns-gpudeck
        expression: |-
          {{ include "gpudeck.cel.namesResource" . }} ||
          {{ include "gpudeck.cel.hasStrayAnnotation" . }}
      - name: is-not-anothers
        expression: |-
          !{{ include "gpudeck.cel.isMirror" . }} && !{{ include "gpudeck.cel.staysWithVolcano" . }}
    failurePolicy: Fail
    # A later webhook may inject a sidecar.
    reinvocationPolicy: IfNeeded
    sideEffects: None
    admissionReviewVersions: [v1]
---
# gpudeck keeps its certificates here. The chart makes it, so that uninstalling removes it.
apiVersion: v1
kind: Secret
metadata:
  name: gpudeck-keys
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpudeck.labels" . | nindent 4 }}
