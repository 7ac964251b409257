apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpudeck-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpudeck.labels" . | nindent 4 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  selector:
    matchLabels: {{ include "gpudeck.selector" "agent" }}
  template:
    metadata: {{- include "gpudeck.podMetadata" (dict "root" . "component" "agent") | nindent 6 }}
    spec:
      {{- include "gpudeck.pod" (dict "root" . "account" "gpudeck-agent" "values" .Values.agent) | nindent 6 }}
      priorityClassName: {{ .Values.agent.priorityClassName | quote }}
      nodeSelector: {{ merge (dict) .Values.nodeSelector (dict "kubernetes.io/os" "linux") | toJson }}
      # The agent reaches the cards the way that GPU pods will, so where it cannot, none are sent.
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      # The driver names processes by their host PIDs.
      hostPID: true
      containers:
        - name: agent
          {{- include "gpudeck.container" (dict "root" . "image" .Values.image) | nindent 10 }}
          args:
            - agent
            - --settings=/etc/gpudeck/settings.json
            - --namespace={{ .Release.Namespace }}
            - --address=$(POD_IP)
            {{- with .Values.agent.fallbackMemory }}
            - --fallback-memory={{ . }}
            {{- end }}
            {{- range .Values.agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: status, containerPort: 8080}
          {{- include "gpudeck.probes" . | nindent 10 }}
          resources: {{ toJson .Values.agent.resources }}
          volumeMounts:
            - {name: settings, mountPath: /etc/gpudeck, readOnly: true}
      volumes:
        - {name: settings, configMap: {name: gpudeck}}
