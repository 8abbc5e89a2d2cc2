apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "pg-agents.labels" . | nindent 4 }}

{{- /* The workers' rules in each namespace: the sandboxes', and those of scopes. */}}
{{- $rules := dict (include "pg-agents.sandboxes" .) (list
      (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "create" "get" "list" "deletecollection"))
      (dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "create"))) }}
{{- $needs := dict
      "list_pods" (list "" "pods" "list")
      "get_pod" (list "" "pods" "get")
      "read_logs" (list "" "pods/log" "get")
      "list_events" (list "" "events" "list")
      "list_deployments" (list "apps" "deployments" "list")
      "delete_pod" (list "" "pods" "delete") }}
{{- range $scope := .Values.scopes }}
{{- range $namespace := $scope.namespaces }}
{{- range $permission := $scope.permissions }}
{{- $need := get $needs $permission }}
{{- $rule := dict "apiGroups" (slice $need 0 1) "resources" (slice $need 1 2) "verbs" (slice $need 2 3) }}
{{- $_ := set $rules $namespace (append (get $rules $namespace | default list) $rule | uniq) }}
{{- end }}
{{- end }}
{{- end }}

{{- range $namespace, $granted := $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $.Release.Namespace }}-{{ $.Release.Name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "pg-agents.labels" $ | nindent 4 }}
rules: {{ toJson $granted }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $.Release.Namespace }}-{{ $.Release.Name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "pg-agents.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $.Release.Namespace }}-{{ $.Release.Name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.Release.Name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
