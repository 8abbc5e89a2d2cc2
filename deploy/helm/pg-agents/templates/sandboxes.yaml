{{- $namespace := include "pg-agents.sandboxes" . }}
{{- if eq $namespace .Release.Namespace }}
{{- fail "sandboxes.namespace must not be the release's own: whoever makes pods in a namespace can read its Secrets." }}
{{- end }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels:
    {{- include "pg-agents.labels" . | nindent 4 }}
    pod-security.kubernetes.io/enforce: restricted
---
# Nothing reaches a sandbox, and it reaches only the workers' link: not DNS, and not the API server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-the-workers
  namespace: {{ $namespace }}
  labels: {{- include "pg-agents.labels" . | nindent 4 }}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace }}}
          podSelector:
            matchLabels: {{- include "pg-agents.labels" . | nindent 14 }}
      ports:
        - {protocol: TCP, port: 5056}
{{- with .Values.sandboxes.quota }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: sandboxes
  namespace: {{ $namespace }}
  labels: {{- include "pg-agents.labels" $ | nindent 4 }}
spec:
  hard: {{ toJson . }}
{{- end }}
