{{- if .Values.certManager.enabled }}
# gpudeck reads this Secret itself, and has the API server trust a renewal before it serves it.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: gpudeck
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpudeck.labels" . | nindent 4 }}
spec:
  secretName: gpudeck-certificate
  commonName: gpudeck
  dnsNames: [gpudeck.{{ .Release.Namespace }}.svc]
  issuerRef: {{ .Values.certManager.issuerRef | default (dict "kind" "Issuer" "name" "gpudeck") | toJson }}
{{- if not .Values.certManager.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: gpudeck
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpudeck.labels" . | nindent 4 }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
