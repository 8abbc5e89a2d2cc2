# The settings of compose.yaml's registry. start-registry adds its password.
version: 0.1
log:
  level: warn
  accesslog: {disabled: true}
http:
  addr: :5000
storage:
  filesystem: {rootdirectory: /var/lib/docker-registry}
  delete: {enabled: true}
