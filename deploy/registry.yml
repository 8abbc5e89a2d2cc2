# The settings of compose.yaml's registry. It asks for no password, so its port is published on loopback alone.
version: 0.1
log:
  level: warn
  accesslog: {disabled: true}
http:
  addr: :5000
storage:
  filesystem: {rootdirectory: /var/lib/docker-registry}
  delete: {enabled: true}
