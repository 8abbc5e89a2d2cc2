apiVersion: v2
name: pg-agents
description: Workers that run pg_agents's agents, each sandbox in a pod of its own
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.33.0-0"
