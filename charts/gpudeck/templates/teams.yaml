{{- define "gpudeck.amountSchema" -}}
type: object
properties:
  cards:
    description: A whole card costs 1, and a share the larger of its memory and compute fractions.
    type: number
    minimum: 0
    maximum: 1000000
  memory:
    description: What pods take of the cards' memory, such as 200Gi.
    x-kubernetes-int-or-string: true
    maxLength: 32
    pattern: '^(0|[0-9]{1,15}(\.[0-9]{1,6})?([MGTP]i?|Ki|k)?)$'
    minimum: 0
{{- end }}

{{/* Before 1.34 the API server takes a quantity to be megabytes long, and refuses a rule that reads one. */}}
{{- define "gpudeck.readsQuantities" -}}
{{ if semverCompare ">=1.34.0-0" .Capabilities.KubeVersion.Version }}true{{ end }}
{{- end }}

{{- define "gpudeck.budgetAmountSchema" -}}
{{ include "gpudeck.amountSchema" . }}
x-kubernetes-validations:
  - rule: has(self.cards) != has(self.memory)
    message: write either cards or memory
  {{- if include "gpudeck.readsQuantities" . }}
  - rule: "!has(self.memory) || !quantity(string(self.memory)).isLessThan(quantity('1Mi')) || quantity(string(self.memory)).compareTo(quantity('0')) == 0"
    message: memory is in bytes; give it a unit, as in 200Gi
  {{- end }}
{{- end }}

{{- /* A template, since Helm neither upgrades nor adds what is in crds/ after the first install. */}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: teams.gpudeck.io
  labels: {{- include "gpudeck.labels" . | nindent 4 }}
  annotations:
    # Deleting it would delete every Team.
    helm.sh/resource-policy: keep
spec:
  group: gpudeck.io
  scope: Cluster
  names: {kind: Team, plural: teams, singular: team}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Guaranteed, type: string, jsonPath: .status.summary.guaranteed}
        - {name: Limit, type: string, jsonPath: .status.summary.limit}
        - {name: Used, type: string, jsonPath: .status.summary.used}
        - {name: Borrowed, type: string, jsonPath: .status.summary.borrowed}
        - {name: Waiting, type: integer, jsonPath: .status.waitingPods}
        - {name: Valid, type: string, jsonPath: '.status.conditions[?(@.type=="Valid")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Problems, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Valid")].message'}
      schema:
        openAPIV3Schema:
          description: Some namespaces, and the GPU budgets that their pods share in every dialect.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-validations:
                - rule: has(self.namespaces) && size(self.namespaces) > 0 || has(self.namespaceSelector)
                  message: a Team needs namespaces or a namespaceSelector
              properties:
                namespaces:
                  type: array
                  items: {type: string, maxLength: 63, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'}
                namespaceSelector:
                  description: Selects further namespaces by their labels.
                  type: object
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                budgets:
                  description: >-
                    A card counts against the first that matches its model. One that none matches is
                    closed to the team.
                  type: array
                  maxItems: 32
                  items:
                    type: object
                    x-kubernetes-validations:
                      - rule: has(self.guaranteed) || has(self.limit)
                        message: a budget needs guaranteed or limit
                      - rule: "!has(self.guaranteed) || !has(self.limit) || has(self.guaranteed.cards) == has(self.limit.cards)"
                        message: guaranteed and limit must both be in cards, or both in memory
                      - rule: >-
                          !has(self.guaranteed) || !has(self.limit) || !has(self.guaranteed.cards) || !has(self.limit.cards) ||
                          self.limit.cards >= self.guaranteed.cards
                        message: limit must be at least guaranteed
                      {{- if include "gpudeck.readsQuantities" . }}
                      - rule: >-
                          !has(self.guaranteed) || !has(self.limit) || !has(self.guaranteed.memory) || !has(self.limit.memory) ||
                          !quantity(string(self.limit.memory)).isLessThan(quantity(string(self.guaranteed.memory)))
                        message: limit must be at least guaranteed
                      {{- end }}
                    properties:
                      models:
                        description: Whole words of a model's name, such as H100. With none, any card.
                        type: array
                        maxItems: 32
                        items: {type: string, maxLength: 128, pattern: '[^\s-]'}
                      guaranteed:
                        description: What the team gets back from borrowers. By default nothing.
                        {{- include "gpudeck.budgetAmountSchema" . | nindent 24 }}
                      limit:
                        description: Above guaranteed, the team borrows. By default the same.
                        {{- include "gpudeck.budgetAmountSchema" . | nindent 24 }}
                weight:
                  description: The team's part of the room that is lent.
                  type: integer
                  default: 1
                  minimum: 1
                  maximum: 1000000
                idle:
                  description: What becomes of a pod that holds a card and computes nothing.
                  type: object
                  required: [after]
                  properties:
                    after:
                      description: Such as 90m, 4h or 2d.
                      type: string
                      maxLength: 35
                      pattern: '^([0-9]{1,6}[wdhms]){1,5}$'
                      x-kubernetes-validations:
                        - {rule: "self.matches('[1-9]')", message: idle.after must be more than 0s}
                    action: {type: string, enum: [warn, evict], default: warn}
            status:
              type: object
              properties:
                observedGeneration: {type: integer}
                namespaces: {type: integer}
                waitingPods: {type: integer}
                budgets:
                  type: array
                  items:
                    type: object
                    properties:
                      models: {type: array, items: {type: string}}
                      waitingPods: {type: integer}
                      {{- range list "guaranteed" "limit" "used" "borrowed" }}
                      {{ . }}: {{- include "gpudeck.amountSchema" $ | nindent 24 }}
                      {{- end }}
                summary:
                  description: The budgets' figures as text, for kubectl's columns.
                  type: object
                  additionalProperties: {type: string}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
